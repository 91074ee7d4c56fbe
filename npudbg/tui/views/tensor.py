"""The tensor inspector. It follows the cursor, so stepping shows values change."""

from contextlib import suppress
from typing import ClassVar, NamedTuple

import numpy as np
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.widget import Widget

from npudbg.analysis import dumps, values
from npudbg.debugger import expressions
from npudbg.debugger.expressions import Tensor
from npudbg.errors import Cancelled, NpudbgError
from npudbg.kernels.tensors import Array
from npudbg.trace.reader import Trace
from npudbg.trace.rows import FIRST_NONFINITE, Task
from npudbg.tui.keys import key
from npudbg.tui.messages import Ask, Execute, Tell
from npudbg.tui.session import Scene, Session
from npudbg.tui.views.base import View
from npudbg.tui.widgets.lines import dotted
from npudbg.tui.widgets.tensor import Histogram, TensorPane
from npudbg.tui.widgets.tensor_data import Loaded
from npudbg.tui.widgets.tensor_pictures import looks_like_photograph

_TYPES = ("uint8", "float32", "float16", "bfloat16", "int32", "int64", "int8")
_LARGEST_SHOWN = 1 << 25


def _blamed(trace: Trace, task: Task) -> tuple[str, int] | None:
    """Return the operand and the element that the task's fault is about."""
    error = trace.error_of(task)
    details = trace.parse(error.details) if error else {}
    found = dumps.bad_bytes(trace, task, details)
    return (found[0].name, details.get("position", 0)) if found else None


class Reading(NamedTuple):
    loaded: Loaded | None
    note: str | None
    is_photograph: bool = False


def _read(trace: Trace, scene: Scene, tensor: Tensor) -> Reading:
    whole = tensor.whole(trace, scene.task, scene.moment)
    part = expressions.select(whole, tensor.selection)
    if part.array.size == 0 or part.missing:
        return Reading(None, f"Its values are {part.note}." if part.array.size else "It has no elements.")
    if part.array.size > _LARGEST_SHOWN:
        return Reading(None, f"It has {part.array.size:,} elements. Press / to look at a slice.")
    is_input = tensor.row is not None and not tensor.row.is_output
    changed = None if is_input or scene.task is None else values.changed(trace, scene.task, tensor.operand, whole)
    shape = whole.array.shape
    axes: tuple[Array, ...] = np.indices(shape, sparse=True)
    coordinates = [np.asarray(np.broadcast_to(along, shape)[tensor.selection]) for along in axes]
    changed = None if changed is None else np.asarray(changed[tensor.selection])
    loaded = Loaded.of(part, changed, coordinates, tensor.framings(trace, scene.task))
    return Reading(loaded, part.note, looks_like_photograph(loaded))


def _has_same_layout(one: Tensor, other: Tensor) -> bool:
    return bool(one.row and other.row and (one.row.dtype, one.row.shape) == (other.row.dtype, other.row.shape))


class TensorView(View):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("v", "mode", "Switch between grid, hex, heat map and picture", "view"),
        key("right_square_bracket,x", "operand(1)", "Show the next operand", "operand", "[ ]"),
        key("left_square_bracket", "operand(-1)", "Show the previous operand"),
        key("o", "about('origin')", "Go to the last writer of this element", "origin"),
        key("slash", "slice", "Choose a slice", "slice"),
        key("t", "retype", "Read the bytes as another element type", "type"),
        key(
            "exclamation_mark",
            "seek",
            "Move to the next NaN or Inf, or else the next changed element",
            "next NaN",
        ),
        key("b", "about('watch')", "Watch this element", "watch"),
        key("S", "save", "Save what is shown as a .npy file, or a picture as a .png file", "save"),
        key("escape", "screen.back", "Leave the inspector", "back"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session, "tensor")
        self.pane = TensorPane()
        self.histogram = Histogram("Values", wrap=False)
        self.tensor: Tensor | None = None
        self.scene: Scene | None = None
        self._background = session.background()
        self._loaded_for: object = None
        self._note: str | None = None
        self._loading = 0

    def compose(self) -> ComposeResult:
        yield self.pane
        yield self.histogram

    def first_focus(self) -> Widget:
        return self.pane

    def inspect(self, tensor: Tensor | None) -> None:
        """Show this tensor from its first element on. With None, the operand that matters most is chosen."""
        self.tensor = tensor
        self.pane.element = 0
        self._loaded_for = None

    def _operand(self, scene: Scene) -> Tensor | None:
        """Return the chosen operand if the task has it, or else the one that matters most."""
        trace = scene.trace
        task = scene.task
        names = [row.name for row in trace.launch(task.launch_id).operands] if task else []
        if task is None or not names:
            return None
        if self.tensor and self.tensor.row and self.tensor.row.name in names:
            with suppress(NpudbgError):
                same_slice = expressions.parse_tensor(trace, task, self.tensor.label)
                if _has_same_layout(same_slice, self.tensor):
                    return same_slice
            return expressions.parse_tensor(trace, task, self.tensor.row.name)
        blamed = _blamed(trace, task)
        default = blamed[0] if blamed else next((name for name in names if name.startswith("out")), names[0])
        return expressions.parse_tensor(trace, task, default)

    def _in_kernel(self, scene: Scene, label: str) -> Tensor | None:
        """Return the tensor of this name at the cursor's instruction, or else the first that it has."""
        for name in (label, *scene.inside.views()) if scene.inside else ():
            with suppress(NpudbgError):
                return expressions.parse_tensor(scene.trace, scene.task, name, scene.inside)
        return None

    def show(self, scene: Scene) -> None:
        self.scene = scene
        if self.tensor and self.tensor.within:
            self.tensor = self._in_kernel(scene, self.tensor.label)
        tensor = self.tensor if self.tensor and self.tensor.row is None else self._operand(scene)
        if (tensor, scene.moment, scene.trace) == self._loaded_for:
            return
        self._loaded_for = tensor, scene.moment, scene.trace
        if tensor is None:
            self._background.cancel()
            self.pane.set_titles(f"Task {scene.task.id}" if scene.task else "Tensor")
            self.pane.say("There is no tensor here. Step on with n, or type :x ADDRESS DTYPE COUNT.")
            self.histogram.show(None)
        else:
            self.tensor = tensor
            self.run_worker(self._load(scene, tensor))

    async def _load(self, scene: Scene, tensor: Tensor) -> None:
        self.pane.set_titles(self._title(scene, tensor), "rebuilding… esc cancels")
        self._loading += 1
        try:
            reading = await self._background.run(lambda trace: _read(trace, scene, tensor))
        except Cancelled:
            return
        except NpudbgError as error:
            reading = Reading(None, str(error))
        finally:
            self._loading -= 1
        self._note = reading.note
        self.histogram.show(reading.loaded)
        if reading.loaded is None:
            self.pane.set_titles(self._title(scene, tensor))
            self.pane.say(reading.note or "", "warn")
        else:
            self.pane.show(reading.loaded, self._element_to_blame(scene, tensor, reading.loaded), reading.is_photograph)
        self.refresh_bindings()

    def _element_to_blame(self, scene: Scene, tensor: Tensor, loaded: Loaded) -> int | None:
        if scene.task is None:
            return None
        blamed = _blamed(scene.trace, scene.task)
        if blamed and tensor.label == blamed[0]:
            return blamed[1]
        if scene.task.magnitude == FIRST_NONFINITE and (loaded.statistics.nan or loaded.statistics.inf):
            return int(np.argmin(np.isfinite(loaded.numbers)))
        return None

    def _title(self, scene: Scene, tensor: Tensor) -> str:
        task = f"Task {scene.task.id} {scene.trace.plan_of(scene.task).title}" if scene.task else "Start"
        instruction = f"instruction {tensor.within[0].number:,}" if tensor.within else None
        return dotted(task, instruction, tensor.label, str(tensor.operand.spec))

    def _element(self) -> str | None:
        """Return the picked element as commands name it."""
        tensor = self.tensor
        loaded = self.pane.loaded
        if tensor is None or loaded is None or tensor.within:
            return None
        index = loaded.index_of(self.pane.element)
        if tensor.row is None:
            address, size_bytes = tensor._replace(selection=tuple(index)).extent()
            return f"{address:#x} {size_bytes}"
        return self._named(f"[{', '.join(map(str, index))}]", tensor.operand.spec.dtype)

    def _named(self, index: str, dtype: str) -> str:
        is_own_type = self.tensor and self.tensor.row and dtype == self.tensor.row.dtype
        return f"{self._tensor_name}{index}" if is_own_type else f"{self._tensor_name}{index} as {dtype}"

    def on_tensor_pane_moved(self) -> None:
        loaded = self.pane.loaded
        element = self.pane.element
        if self.scene and self.tensor and loaded:
            value = f"{loaded.index_of(element)} = {loaded.numbers[element] if loaded.is_known(element) else '?'}"
            subtitle = dotted(
                value if self.pane.is_table else None, self.pane.mode, (self._note or "").partition(":")[0]
            )
            self.pane.set_titles(self._title(self.scene, self.tensor), subtitle)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "about" and self.session.trace.is_imported:
            return False
        return action not in ("mode", "about", "seek", "save") or self.pane.loaded is not None or self._loading > 0

    @property
    def _tensor_name(self) -> str | None:
        """The name of the operand, buffer or variable in view, or None for plain memory."""
        named = self.tensor and not self.tensor.label[:1].isdigit()
        return self.tensor.label.partition("[")[0].partition(" ")[0] if self.tensor and named else None

    def action_mode(self) -> None:
        self.pane.next_mode()

    def action_operand(self, change: int) -> None:
        task = self.scene and self.scene.task
        names = [row.name for row in self.session.trace.launch(task.launch_id).operands] if task else []
        names = [*self.scene.inside.views(), *names] if self.scene and self.scene.inside else names
        if names:
            current = self._tensor_name
            at = names.index(current) + change if current in names else 0
            self.post_message(Execute(f"print {names[at % len(names)]}"))

    def action_about(self, command: str) -> None:
        if element := self._element():
            self.post_message(Execute(f"{command} {element}"))

    def action_slice(self) -> None:
        if self.tensor:
            self.post_message(Ask(f"print {self._tensor_name}[" if self._tensor_name else f"x {self.tensor.label}"))

    def action_retype(self) -> None:
        if self.tensor is None:
            return
        current = self.tensor.operand.spec.dtype
        types = list(dict.fromkeys([self.tensor.row.dtype, *_TYPES] if self.tensor.row else [*_TYPES, current]))
        at = types.index(current) if current in types else 0
        for dtype in types[at + 1 :] + types[:at]:
            with suppress(NpudbgError):
                shape = "x".join(map(str, self.tensor.as_type(dtype).operand.spec.shape))
                memory = f"x {self.tensor.operand.address or 0:#x} {dtype} {shape}"
                self.post_message(Execute(f"print {self._named('', dtype)}" if self._tensor_name else memory))
                return

    def action_seek(self) -> None:
        loaded = self.pane.loaded
        if loaded:
            bad = ~np.isfinite(loaded.numbers)
            found = np.flatnonzero(bad if bad.any() or loaded.changed is None else loaded.changed)
            if found.size:
                self.pane.select(int(found[np.searchsorted(found, self.pane.element, "right") % found.size]))
            else:
                self.post_message(Tell("No element is NaN, Inf or changed."))

    def action_save(self) -> None:
        if self.tensor and self.scene:
            name = self._tensor_name or "memory"
            suffix = "png" if self.pane.mode == "picture" else "npy"
            self.post_message(Ask(f"save {self.tensor.label} to task{self.scene.moment.task_id}-{name}.{suffix}"))

    def cancel(self) -> bool:
        self._background.cancel()
        self._loaded_for = None if self._loading else self._loaded_for
        return False

    def copy_text(self) -> tuple[str, str] | None:
        return (str(self.pane.loaded.numbers[self.pane.element]), "the element") if self.pane.loaded else None
