"""A base model with a trainable adapter, which gives the losses and the gradient of one window at a time.

No window is ever in a batch with another. Kernels round differently by a batch's shape, so one privacy unit could
otherwise move the gradient of another.
"""

import numpy as np
import torch

from mpc_service.common.language.model import TextGenerator
from mpc_service.common.language.windows import Window
from mpc_service.contract.errors import ServiceError, required
from mpc_service.contract.job.sections import BaseJob
from mpc_service.contract.models.adapters import adapter_files, adapter_layout
from parties.learning.inputs import Floats
from parties.learning.language.products import use_onednn


class AdaptedNetwork:
    """The language model of a job. Its adapter starts at zero, where it leaves the base model as it is.

    Attributes:
        generator: The same model, to complete prompts with.
    """

    def __init__(self, job: BaseJob, device: str = "cpu") -> None:
        layout = adapter_layout(required(job.model))
        zeros = {name: np.zeros(output.shape) for name, output in layout.items()}
        if device != "cpu" and not torch.cuda.is_available():
            raise ServiceError(f"its torch cannot use {device}; install a build for CUDA, or serve with --device cpu")
        self.generator = TextGenerator(adapter_files(job, zeros), device)
        self._model = self.generator.model
        self._device = device
        self._weights = [self._model.get_parameter(f"base_model.model.{name}.lora_B.default.weight") for name in layout]
        for weight in self._weights:
            weight.requires_grad_()
        if device == "cpu":
            use_onednn(self._model)

    def load(self, parameters: Floats) -> None:
        """Set the adapter from one flat vector, in the order of its layout."""
        flat = torch.tensor(parameters, dtype=torch.float32, device=self._device)
        torch.nn.utils.vector_to_parameters(flat, self._weights)

    def logits(self, window: Window) -> torch.Tensor:
        """Give the logits that predict the window's targets. Those of its other tokens are never formed."""
        inputs = torch.tensor([window.tokens[:-1]], device=self._device)
        logits: torch.Tensor = self._model(inputs, logits_to_keep=window.targets, use_cache=False).logits[0]
        return logits

    def losses(self, window: Window) -> Floats:
        """Give the negative log-likelihood of each of the window's targets."""
        with torch.no_grad():
            return self._losses(window).cpu().numpy().astype(np.float64)

    def gradient(self, window: Window) -> Floats:
        """Give the gradient of the sum of those losses, as one flat vector in the host's memory."""
        gradients = torch.autograd.grad(self._losses(window).sum(), self._weights)
        return torch.nn.utils.parameters_to_vector(gradients).cpu().numpy().astype(np.float64)

    def _losses(self, window: Window) -> torch.Tensor:
        targets = torch.tensor(window.tokens[-window.targets :], device=self._device)
        return torch.nn.functional.cross_entropy(self.logits(window), targets, reduction="none")
