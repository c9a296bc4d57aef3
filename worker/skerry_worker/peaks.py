"""What GPUs can do at best."""

# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first name that a GPU's name contains counts.
PEAK_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "GH200": 989,
    "H200 NVL": 835,
    "H200": 989,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H800": 989,
    "A100": 312,
    "A800": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "A10G": 70,
    "A10": 125,
    "RTX A6000": 155,
    "RTX 4090": 165,
    "RTX 3090": 71,
}


def peak_flops(gpu_name: str) -> float | None:
    words = f" {gpu_name.replace('-', ' ')} "
    return next((peak * 1e12 for name, peak in PEAK_TFLOPS.items() if f" {name} " in words), None)
