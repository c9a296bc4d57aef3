# With the machine's GPUs, through the NVIDIA Container Toolkit:
#   docker compose -f compose.yaml -f compose.gpu.yaml up -d --build
services:
  skerry:
    image: skerry:cuda
    build:
      args: {DEVICE: cuda}
    ulimits:
      memlock: -1
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
