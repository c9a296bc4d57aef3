"""What trained beside the model's own weights: LoRA's matrices, and new tokens' rows."""

import json

from torch import Tensor

from skerry_worker.corpus.files.model_folder import ADAPTER_WEIGHTS
from skerry_worker.runtime.export.trained import TrainedModel
from skerry_worker.runtime.export.writing import Publish, entry_of, write_file
from skerry_worker.runtime.lora.adapter_files import BIAS, PREFIX
from skerry_worker.runtime.lora.targets import Target
from skerry_worker.runtime.models.tensor_files import raw
from skerry_worker.runtime.models.weights import first_weights


def gather_adapter(model: TrainedModel, names: list[str]) -> "TrainedAdapter | None":
    """Every rank calls this, with the `names` that its stage trained. Rank 0 gets the adapter."""
    gathering = model.tensors(names, set(names))
    if not gathering.is_writer:
        gathering.finish()
        return None
    stages = model.pipeline.gather({name: gathering.take(name) for name in names})
    tensors = {name: tensor for stage in stages or () for name, tensor in stage.items()}
    return TrainedAdapter(tensors, model) if tensors else None


class TrainedAdapter:
    def __init__(self, tensors: dict[str, Tensor], model: TrainedModel) -> None:
        assert model.selection
        self._tensors, self._spec, self._blueprint = tensors, model.spec, model.blueprint
        self._selection = selection = model.selection
        self._targets = {target.weight: target for target in selection.targets}
        self._rows = {rows.weight: rows for rows in selection.new_rows}
        self.changed = {*self._targets, *self._rows}
        """The names of the model's weights that merging changes."""

    def merged(self, name: str, weight: Tensor) -> Tensor:
        """`weight` is the model's own, in fp32."""
        if rows := self._rows.get(name):
            weight = rows.merged(weight, self._tensors[rows.name])
        if target := self._targets.get(name):
            weight = target.merged(weight, *self._matrices(target))
        return weight

    def write_weights(self, publish: Publish) -> None:
        tensors = {rows.name: self._tensors[rows.name] for rows in self._rows.values()}
        for target in self._targets.values():
            tensors.update(zip(target.keys, target.to_peft(*self._matrices(target)), strict=True))
        for name in self._blueprint.token_tables:
            if name.endswith(".bias"):  # peft would leave the new tokens' entries to chance
                source = first_weights(self._blueprint, self._spec.train.seed)
                tensors[name.removesuffix(".bias") + BIAS] = source.whole(name)
        entries = {PREFIX + key: entry_of(tensor) for key, tensor in tensors.items()}
        with publish(ADAPTER_WEIGHTS) as path:
            write_file(path, entries, ((PREFIX + key, raw(t)) for key, t in tensors.items()))

    def config(self) -> str:
        """Without the settings that are not in use, which an older peft would refuse."""
        model, lora = self._spec.model, self._spec.lora
        assert lora
        own = {key: value for key, value in self._selection.peft_settings().items() if value}
        if own["lora_alpha"] % 1 == 0:  # some readers take only a whole number
            own["lora_alpha"] = int(own["lora_alpha"])
        settings: dict[str, object] = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": model.name,
            "revision": model.revision,
            "inference_mode": True,
            "bias": "none",
            # peft has no dropout for experts, and would not load an adapter that asks for it.
            "lora_dropout": 0.0 if "target_parameters" in own else lora.dropout,
            "target_modules": [],
        }
        return json.dumps(settings | own, indent=2) + "\n"

    def _matrices(self, target: Target) -> tuple[Tensor, Tensor]:
        """`model.freeze` may have kept one as it began."""
        a, b = map(self._tensors.get, target.names)
        if a is None or b is None:
            first_a, first_b = self._selection.first_values(target)
            return first_a if a is None else a, first_b if b is None else b
        return a, b
