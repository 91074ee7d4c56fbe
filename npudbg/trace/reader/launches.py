"""What tasks do: their plans, their operands and their costs."""

from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from npudbg.chips.card_names import CardKernel
from npudbg.trace.reader.file import TraceFile, as_tuple
from npudbg.trace.rows import Launch, Operand, Plan, Task

if TYPE_CHECKING:
    from npudbg.chips.cost import Cost


class LaunchLookups(TraceFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.launch = lru_cache(20_000)(self._launch)
        self.plan = lru_cache(20_000)(self._plan)
        self.card_kernel = lru_cache(20_000)(self._card_kernel)

    def plan_of(self, task: Task) -> Plan:
        return self.launch(task.launch_id).plan

    def _plan(self, plan_id: int) -> Plan:
        plan = self._required(Plan, "_plan", plan_id)
        return plan._replace(attrs=self.parse(str(plan.attrs)))

    def _card_kernel(self, plan_id: int) -> CardKernel | None:
        """Return what a card's profile calls a simulated plan's kernel, or None if that is not known."""
        return self.one(CardKernel, "SELECT name, op_type, core FROM _card_kernel WHERE plan_id = ?", plan_id)

    def card_title(self, plan: Plan) -> str:
        """Return the plan's title as a card's profile has it."""
        card = self.card_kernel(plan.id)
        return card.op_type if card else plan.title

    def _launch(self, launch_id: int) -> Launch:
        _, plan_id, signal_id = self._required(as_tuple, "_launch", launch_id)
        operands = []
        sql = "SELECT * FROM _operand WHERE launch_id = ? ORDER BY is_output, slot"
        for _, *columns in self.all(as_tuple, sql, launch_id):
            stored = Operand(*columns)
            strides = self._sizes(stored.strides) if stored.strides else None
            operands.append(stored._replace(shape=self._sizes(stored.shape), strides=strides))
        node = self.one(as_tuple, "SELECT name, forward_stack_id FROM _node WHERE launch_id = ?", launch_id) or ()
        return Launch(launch_id, self.plan(plan_id), signal_id, tuple(operands), *node)

    def _sizes(self, text: object) -> tuple[int, ...]:
        sizes = self.parse(str(text))
        if not isinstance(sizes, list) or not all(type(size) is int for size in sizes):
            raise self.damaged("a shape is not a list of whole numbers")
        return tuple(sizes)

    def cost(self, plan: Plan) -> "Cost":
        """Return the cost with which the plan was recorded."""
        from npudbg.chips.cost import Cost  # A query starts sooner without the descriptions of chips.
        from npudbg.chips.counters import Counter, Traffic

        sql = "SELECT * FROM _plan_counter WHERE plan_id = ?"
        counters = {metric: Counter(*terms) for _, metric, *terms in self.rows(sql, (plan.id,))}
        sql = "SELECT read_bytes, written_bytes, cold_bytes, cold_ns FROM _plan_traffic WHERE plan_id = ?"
        traffic = self.one(Traffic, sql, plan.id) or Traffic()
        return Cost(plan.resource, plan.units, plan.base_ns, counters, traffic)
