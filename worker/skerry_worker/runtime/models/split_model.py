"""One rank's share of a model of a known family."""

from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor, nn

from skerry.rules.ranges import share
from skerry.spec import JobSpec
from skerry_worker.runtime.bootstrap.mesh import Mesh
from skerry_worker.runtime.models.attention import IMPLEMENTATION, Attend
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.families import Family, decoder_of
from skerry_worker.runtime.models.fused import fuse
from skerry_worker.runtime.models.mixture import Mixtures
from skerry_worker.runtime.models.pieces import Copies, Piece
from skerry_worker.runtime.models.rope import RotaryTables
from skerry_worker.runtime.models.side_inputs import PROJECTION, TABLE, SideInputs, stage_width
from skerry_worker.runtime.models.split import Splitter
from skerry_worker.runtime.models.stage import DecoderStage, view_of
from skerry_worker.runtime.models.weights import WeightSource, first_weights
from skerry_worker.runtime.mp.linear import Matrix
from skerry_worker.runtime.mp.vocabulary import OutputLayer, VocabParallelEmbedding
from skerry_worker.runtime.pipeline.executor import Stage


class SplitModel:
    def __init__(self, blueprint: Blueprint, family: Family, spec: JobSpec, mesh: Mesh) -> None:
        self.blueprint, self.family, self.spec, self.mesh = blueprint, family, spec, mesh
        self.module = model = blueprint.skeleton(attn_implementation=IMPLEMENTATION)
        self.decoder = decoder_of(model)
        self.hidden_size = stage_width(self.decoder.config, family)
        self._weights: WeightSource | None = None
        self._splitter = Splitter(model, family, mesh.tensor, spec.mp.async_allreduce, mesh.device)
        self._mixtures = Mixtures(model, self._splitter, mesh)
        self.routers = self._mixtures.routers
        table = model.get_input_embeddings().weight
        self._tied = model.get_output_embeddings().weight is table
        self._words = share(len(table), mesh.tensor.index, mesh.tensor.size)
        self._table_copies: Copies = "tied" if self._tied and mesh.pipeline.size > 1 else "none"
        self._modules: list[nn.Module] = []
        self.layers: list[nn.Module] = []

        self._rebuild_rotary()
        spans = [range(a, b) for a, b in pairwise(accumulate(mesh.plan.stages, initial=0))]
        mine = range(mesh.pipeline.index, len(spans), mesh.pipeline.size)
        self.stages: dict[int, Stage] = {
            index: self._stage(index, spans[index], is_last=index == len(spans) - 1)
            for index in mine
        }
        self.units = [(module, list(module.parameters())) for module in self._modules]
        used = dict.fromkeys(parameter for _, held in self.units for parameter in held)
        self.pieces = [self._splitter.pieces[parameter] for parameter in used]
        self._load_buffers()

    def initial_value(self, piece: Piece) -> Tensor:
        return self._source().read(piece)

    def forget_initial_values(self) -> None:
        self._weights = None

    def _source(self) -> WeightSource:
        if not self._weights:
            self._weights = first_weights(self.blueprint, self.spec.train.seed)
        return self._weights

    def _stage(self, index: int, span: range, is_last: bool) -> DecoderStage:
        base, mesh = self.decoder, self.mesh
        if index == 0:
            self._take_embeddings()
        for number in span:
            layer = getattr(base, self.family.layers)[number]
            self._mixtures.split(layer)
            self._splitter.split_layer(layer)
            self._mixtures.watch(layer)
            fuse(layer)
            self._modules.append(layer)
            self.layers.append(layer)
        view = view_of(base, self.family, span, index == 0) if span or index == 0 else None
        attend = partial(Attend, tensor=mesh.tensor, sequence=mesh.sequence)
        side_inputs = SideInputs(base, span, mesh.tensor) if self.family.has_side_inputs else None
        if side_inputs and view:
            side_inputs.prepare(view)
        ids = (getattr(self.module.config, name) for name in self.family.placeholders)
        read_as = {id: base.config.pad_token_id for id in ids if id is not None}
        ending = self._take_ending() if is_last else None
        return DecoderStage(index, view, ending, attend, self.routers, side_inputs, read_as)

    def _take_embeddings(self) -> None:
        stock = self.module.get_input_embeddings()
        self.module.set_input_embeddings(self._take_table(stock, self._table_copies))
        if self.family.position_table:
            self._keep_whole(self.family.position_table)
        if self.family.has_side_inputs and hasattr(self.decoder, TABLE):
            setattr(self.decoder, TABLE, self._take_table(getattr(self.decoder, TABLE), "none"))
            for name in PROJECTION:
                self._keep_whole(name)

    def _take_table(self, stock: Any, copies: Copies) -> VocabParallelEmbedding:
        words = share(len(stock.weight), self.mesh.tensor.index, self.mesh.tensor.size)
        embedding = VocabParallelEmbedding(
            self._splitter.take(stock.weight, 0, words, copies),
            words.start,
            self.mesh.tensor,
            stock.padding_idx,
            getattr(stock, "scalar_embed_scale", 1),
        )
        self._modules.append(embedding)
        return embedding

    def _take_ending(self) -> tuple[nn.Module, OutputLayer]:
        norm = self._keep_whole(self.family.final_norm)
        head, take = self.module.get_output_embeddings(), self._splitter.take
        if self._tied and self.mesh.pipeline.size == 1:
            weight = self.module.get_input_embeddings().weight
        else:
            weight = take(head.weight, 0, self._words, self._table_copies)
        bias = None if head.bias is None else take(head.bias, 0, self._words)
        output = OutputLayer(
            Matrix(weight, bias),
            self._words,
            len(head.weight),
            self.mesh.tensor,
            scale=1 / (self._setting(self.family.logit_divisor) or 1),
            cap=self._setting(self.family.logit_cap),
        )
        self._modules.append(output)
        return norm, output

    def _keep_whole(self, name: str) -> nn.Module:
        self._splitter.keep_whole(stock := getattr(self.decoder, name))
        setattr(self.decoder, name, module := fuse(stock))
        self._modules.append(module)
        return module

    def _setting(self, name: str | None) -> Any:
        return name and getattr(self.decoder.config, name)

    def _load_buffers(self) -> None:
        """Such as a router's correction bias. They never train, and stay in fp32."""
        if self.mesh.device.type == "meta":
            return
        mine = {buffer for layer in self.layers for buffer in layer.buffers()}
        for name, stock in self.module.state_dict(keep_vars=True).items():
            if stock in mine:
                value = self._source().whole(name).to(self.mesh.device, stock.dtype, copy=True)
                owner, _, own_name = name.rpartition(".")
                setattr(self.module.get_submodule(owner), own_name, value)

    def _rebuild_rotary(self) -> None:
        """Its tables are in no file, and on the meta device they were never computed."""
        base = self.decoder
        if rotary := getattr(base, "rotary_emb", None):
            stock, mesh = type(rotary)(base.config), self.mesh
            base.rotary_emb = RotaryTables(stock, self.spec.data.seq_len, mesh.sequence)
