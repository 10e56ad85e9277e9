"""torch's LSTM and GRU, with their weights as linear layers that can be replaced."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from workbench.layers.composite import Composite, build_linear
from workbench.layers.linear import Int8Linear

State = Tensor | tuple[Tensor, ...]


class Recurrent(Composite):
    """Each direction has `ih_l0` and `hh_l0`, and `hr_l0` with a projection, named as in torch."""

    hidden_size: int
    proj_size: int
    num_layers: int
    batch_first: bool
    dropout: float

    def __init__(self, source: nn.LSTM | nn.GRU) -> None:
        super().__init__(source)
        self.is_lstm = isinstance(source, nn.LSTM)
        self.direction_suffixes = ("", "_reverse") if source.bidirectional else ("",)
        for name, weight in source.named_parameters():
            if (linear_name := name.removeprefix("weight_")) != name:
                bias = getattr(source, f"bias_{linear_name}", None)
                self.add_module(linear_name, build_linear(weight, bias))

    def flatten_parameters(self) -> None:
        """Do nothing. Models call this method of torch's RNNs for cuDNN."""

    def forward(
        self, input: Tensor | PackedSequence, hx: State | None = None
    ) -> tuple[Tensor | PackedSequence, State]:
        initial_states = None if hx is None else [hx] if isinstance(hx, Tensor) else list(hx)
        if isinstance(input, PackedSequence):
            rows, batch_sizes, sorted_indices, unsorted_indices = input
            if initial_states and sorted_indices is not None:
                initial_states = [state.index_select(1, sorted_indices) for state in initial_states]
            rows, final_states = self._run_layers(
                rows, initial_states, int(batch_sizes[0]), batch_sizes
            )
            if unsorted_indices is not None:
                final_states = [state.index_select(1, unsorted_indices) for state in final_states]
            output: Tensor | PackedSequence = PackedSequence(
                rows, batch_sizes, sorted_indices, unsorted_indices
            )
        elif input.dim() == 2:
            output, final_states = self._run_layers(
                input, initial_states and [state[:, None] for state in initial_states], 1
            )
            final_states = [state[:, 0] for state in final_states]
        else:
            x = input.transpose(0, 1) if self.batch_first else input
            rows, final_states = self._run_layers(x.flatten(0, 1), initial_states, x.shape[1])
            rows = rows.unflatten(0, x.shape[:2])
            output = rows.transpose(0, 1) if self.batch_first else rows
        return output, tuple(final_states) if self.is_lstm else final_states[0]

    def _run_layers(
        self,
        rows: Tensor,
        initial_states: list[Tensor] | None,
        batch_size: int,
        batch_sizes: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """Run all layers on time-major `rows`: step 0 of every sample, then step 1, and so on."""
        widths = [self.proj_size or self.hidden_size, self.hidden_size][: 1 + self.is_lstm]
        shapes = [
            (self.num_layers * len(self.direction_suffixes), batch_size, width) for width in widths
        ]
        states = initial_states or [rows.new_zeros(shape) for shape in shapes]
        if (actual_shapes := [tuple(state.shape) for state in states]) != shapes:
            raise RuntimeError(f"Expected hidden states of shapes {shapes}, got {actual_shapes}.")
        final_states: list[list[Tensor]] = []
        for layer_index in range(self.num_layers):
            rows = functional.dropout(rows, self.dropout, self.training and layer_index > 0)
            outputs = []
            for suffix in self.direction_suffixes:
                state = [stacked[len(final_states)] for stacked in states]
                output, state = self._run_direction(
                    f"l{layer_index}{suffix}", rows, state, batch_sizes
                )
                outputs.append(output)
                final_states.append(state)
            rows = torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
        return rows, [torch.stack(tensors) for tensors in zip(*final_states, strict=True)]

    def _run_direction(
        self, name: str, rows: Tensor, state: list[Tensor], batch_sizes: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        gates, hidden_layer = getattr(self, f"ih_{name}")(rows), getattr(self, f"hh_{name}")
        is_reversed = name.endswith("reverse")
        # In the Python loop, `hidden_layer` itself rejects a backward pass.
        needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in (gates, *state))
        if isinstance(hidden_layer, Int8Linear) and not (self.proj_size or needs_grad):
            result = hidden_layer.engine.run_recurrence(
                gates, hidden_layer.packed, state, batch_sizes, is_reversed
            )
            if result is not None:
                return result[0].to(rows.dtype), list(result[1].to(rows.dtype))
        if batch_sizes is None:  # split and len would fix the batch size of a traced graph
            steps = gates.unflatten(0, (-1, state[0].shape[0])).unbind()
        else:
            steps = gates.split(batch_sizes.tolist())
        outputs = []
        for step in reversed(steps) if is_reversed else steps:
            active_count = step.shape[0]
            new_state = self._run_cell(
                step,
                hidden_layer(state[0][:active_count]),
                [tensor[:active_count] for tensor in state],
            )
            if self.proj_size:
                new_state[0] = getattr(self, f"hr_{name}")(new_state[0])
            outputs.append(new_state[0])
            state = [
                torch.cat([new, old[active_count:]])
                for new, old in zip(new_state, state, strict=True)
            ]
        return torch.cat(outputs[::-1] if is_reversed else outputs), state

    def _run_cell(
        self, input_gates: Tensor, hidden_gates: Tensor, state: list[Tensor]
    ) -> list[Tensor]:
        if self.is_lstm:
            gates = input_gates + hidden_gates
            input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
            cell_state = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
            return [output_gate.sigmoid() * cell_state.tanh(), cell_state]
        offset = 2 * self.hidden_size  # of the candidate, after the two gates
        gates = (input_gates[:, :offset] + hidden_gates[:, :offset]).sigmoid()
        reset_gate, update_gate = gates.chunk(2, 1)
        candidate = (input_gates[:, offset:] + reset_gate * hidden_gates[:, offset:]).tanh()
        return [candidate + update_gate * (state[0] - candidate)]
