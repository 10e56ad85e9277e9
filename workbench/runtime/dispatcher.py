"""Chooses how to run each call: by a verified plan, by tracing a new one, or unfused."""

import warnings
from collections import Counter
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import nn

from workbench.core.errors import WorkbenchWarning
from workbench.core.model_state import STATE_CHANGE_REASON, ModelState
from workbench.graph.cache import TRACING_LOCK, TraceCache, get_failure_reason
from workbench.layers.base import Int8Layer
from workbench.runtime.calls import Call
from workbench.runtime.fallback import needs_unfused_run, run_with_fallback
from workbench.runtime.plan import ExecutionPlan
from workbench.runtime.verification import MAX_MISMATCH_COUNT, MismatchError

MAX_STATE_COUNT = 8
MAX_SHAPE_COUNT = 4096


class StatePlans:
    """The plans that are valid for as long as the model is in `state`."""

    def __init__(self, state: ModelState) -> None:
        self.state = state  # keeps alive the objects whose ids are in its signature
        self.cache = TraceCache(ExecutionPlan, may_guard=True)
        self.failures: dict[Hashable, str] = {}  # reasons, by Call.signature
        self.mismatch_counts: Counter[Hashable] = Counter()
        self.verified_plans: set[ExecutionPlan] = set()
        self._verified_by_shapes: dict[Hashable, ExecutionPlan] = {}

    def find_verified_plan(self, call: Call) -> ExecutionPlan | None:
        key = call.signature, *[(tensor.shape, tensor.is_contiguous()) for tensor in call.tensors]
        if plan := self._verified_by_shapes.get(key):
            return plan
        plan = (
            None
            if call.signature in self.failures
            else self.cache.find_entry(call.signature, call.tensors)
        )
        if plan is None or plan not in self.verified_plans:
            return None
        if len(self._verified_by_shapes) < MAX_SHAPE_COUNT:
            self._verified_by_shapes[key] = plan
        return plan

    def is_fusion_disabled(self, call: Call) -> bool:
        may_retry = 0 < self.mismatch_counts[call.signature] < MAX_MISMATCH_COUNT
        has_failed = call.signature in self.failures and not may_retry
        return has_failed or len(self.failures) >= MAX_SHAPE_COUNT


class Dispatcher:
    def __init__(self) -> None:
        self.latest: StatePlans | None = None
        self._current: tuple[ModelState, StatePlans | None] | None = None
        self._by_signature: dict[Hashable, StatePlans] = {}
        # If true, a model state is traced only after it is unchanged for two consecutive calls.
        self.is_volatile = False
        self._warned_reasons: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Dispatcher, ()

    def run(self, model: nn.Module, call: Call) -> Any:
        if call.requires_grad and torch.is_grad_enabled():
            return call.run_unfused(model)  # a graph has no backward, and would act as a constant
        if (plans := self._get_plans(model)) is None:
            return call.run_unfused(model)
        if plan := plans.find_verified_plan(call):
            return run_with_fallback(
                partial(plan.run, call.tensors),
                partial(call.run_unfused, model),
                partial(_show_range_notice, model),
            )
        if plans.is_fusion_disabled(call):
            return call.run_unfused(model)
        return self._run_first_call(model, call)

    def _get_plans(self, model: nn.Module, is_required: bool = False) -> StatePlans | None:
        current = self._current
        if current and current[0].is_current():
            if current[1]:
                return current[1]
            state, is_required = current[0], True
        else:
            state = ModelState(model)
        with TRACING_LOCK:
            plans = self._by_signature.get(state.signature)
            if plans is None and (is_required or not self.is_volatile):
                plans = self._add_state(state)
            self._current, self.latest = (state, plans), plans or self.latest
        return plans

    def _add_state(self, state: ModelState) -> StatePlans:
        tensor_ids = set(map(id, state.tensors))
        for signature, plans in list(self._by_signature.items()):
            if not tensor_ids.issuperset(map(id, plans.state.tensors)):
                del self._by_signature[signature]  # it would keep replaced weights alive
        if len(self._by_signature) >= MAX_STATE_COUNT:
            del self._by_signature[next(iter(self._by_signature))]
            self.is_volatile = True
        return self._by_signature.setdefault(state.signature, StatePlans(state))

    def _run_first_call(self, model: nn.Module, call: Call) -> Any:
        """Trace and verify a plan. Only the unfused run has side effects, like filling a cache."""
        random_state = torch.get_rng_state()
        expected = call.run_unfused(model)  # invalid input raises the model's error here
        with TRACING_LOCK:
            plans = self._get_plans(model, is_required=True)
            assert plans is not None
            try:
                plan = plans.cache.find_entry(call.signature, call.tensors)
                plan = plan or plans.cache.add_entry(
                    call.signature, model, call.replay, call.tensors
                )
                with torch.random.fork_rng(devices=[]):
                    torch.set_rng_state(random_state)
                    actual = plan.run_and_compare(call.tensors, expected)
            except Exception as error:  # an untraceable model must still run
                if needs_unfused_run(error):
                    return expected  # the next call verifies the graph
                plans.failures[call.signature] = reason = get_failure_reason(error)
                is_mismatch = isinstance(error, MismatchError)
                plans.mismatch_counts[call.signature] += 1 if is_mismatch else MAX_MISMATCH_COUNT
                self.is_volatile |= reason == STATE_CHANGE_REASON
                if reason not in self._warned_reasons:
                    self._warned_reasons.add(reason)
                    message = f"wb.fuse runs this call unfused, since {reason}."
                    warnings.warn(message, WorkbenchWarning, stacklevel=2)
                return expected
            plans.verified_plans.add(plan)
            plans.failures.pop(call.signature, None)
            plans.mismatch_counts.pop(call.signature, None)
        return actual


def _show_range_notice(model: nn.Module) -> None:
    next(layer for layer in model.modules() if isinstance(layer, Int8Layer)).range_notice.show()
