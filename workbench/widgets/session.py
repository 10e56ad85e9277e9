"""The state of the widget: a model with its data, a quantization run, and their Python code."""

from dataclasses import dataclass, field, replace

from torch import nn

from workbench.analysis.result import Result
from workbench.core.batches import Batch, get_holdout_start, move_batch
from workbench.executors.jobs import split_engine
from workbench.loading.sources import LoadedModel
from workbench.quantization.qconfig import QConfig
from workbench.quantization.quantize import quantize
from workbench.search.workloads import copy_to_device

MOVE_TO_GPU_CODE = """from workbench.batches import moved
model, batches = model.cuda(), [moved(batch, "cuda") for batch in batches]"""


@dataclass(frozen=True)
class ModelWithData:
    loaded_model: LoadedModel
    batches: list[Batch]
    data_code: str

    @property
    def model(self) -> nn.Module:
        return self.loaded_model.model

    @property
    def _holdout_start(self) -> int:
        return get_holdout_start(len(self.batches))

    @property
    def calibration(self) -> list[Batch]:
        return self.batches[: self._holdout_start or 1]

    @property
    def inputs(self) -> list[Batch]:
        """The batches held out from calibration. A single batch is used for both."""
        return self.batches[self._holdout_start :]

    @property
    def code(self) -> str:
        start = self._holdout_start
        split_code = f"calibration, inputs = batches[:{start or 1}], batches[{start}:]"
        lines = "import workbench as wb\n", self.loaded_model.code, self.data_code, split_code
        return "\n".join(filter(None, lines))

    def to_engine_device(self, engine: str) -> ModelWithData:
        """Return a copy on the GPU if `engine` is "cuda", otherwise `self`."""
        if engine != "cuda":
            return self
        code = f"{self.data_code}\n{MOVE_TO_GPU_CODE}".strip()
        loaded_model = replace(self.loaded_model, model=copy_to_device(self.model, "cuda"))
        return ModelWithData(
            loaded_model, [move_batch(batch, "cuda") for batch in self.batches], code
        )


@dataclass(frozen=True)
class RunSettings:
    label: str
    qconfig: QConfig
    engine: str
    allow_saturation: bool = False
    calibration_split: str = "calibration"  # or "inputs"

    @property
    def is_remote(self) -> bool:
        return bool(split_engine(self.engine)[1])

    @property
    def local_settings(self) -> RunSettings:
        """Settings that give the same weights locally: a remote engine becomes the target."""
        if not self.is_remote:
            return self
        target = self.qconfig.target or split_engine(self.engine)[0]
        return replace(self, qconfig=self.qconfig.replace(target=target), engine="auto")

    def quantize_model(self, model_with_data: ModelWithData) -> nn.Module:
        model = model_with_data.model
        batches = getattr(model_with_data, self.calibration_split)
        return quantize(
            model,
            self.local_settings.qconfig,
            calibration=batches,
            engine=self.local_settings.engine,
            allow_saturation=self.allow_saturation,
        )

    def generate_code(self, qconfig: QConfig) -> str:
        """Return the wb.quantize call. `qconfig` is the recorded one, which names its target."""
        saturation_argument = ", allow_saturation=True" if self.allow_saturation else ""
        return (
            f"qconfig = wb.QConfig.from_json({qconfig.to_json(indent=None)!r})\n"
            f"q = wb.quantize(model, qconfig, calibration={self.calibration_split}, "
            f"engine={self.local_settings.engine!r}{saturation_argument})"
        )

    @property
    def scoring_code(self) -> str:
        timing_code = "print(wb.benchmark(model, q, inputs))"
        if self.is_remote:
            timing_code = (
                "# Set `client` to your cluster's.\n"
                f"print(wb.sweep(model, qconfig, {self.engine!r}, "
                f"calibration={self.calibration_split}, inputs=inputs, client=client, "
                f"allow_saturation={self.allow_saturation}))"
            )
        return f"print(wb.compare(model, q, inputs))\n{timing_code}"


@dataclass(frozen=True)
class QuantizationRun:
    model_with_data: ModelWithData  # on the engine's device
    settings: RunSettings
    quantized: nn.Module
    code: str
    results: dict[str, Result] = field(default_factory=dict)  # by title, in order of completion
