"""The CPU back end. The rest of the library uses only the names below.

Graph --lowering--> instructions --passes, codegen--> instructions --tasks--> Plan
"""

from parallel_ad.backends.cpu.encoding import tasks_by_runner
from parallel_ad.backends.cpu.executable import Executable, NativeStage, SplitExecutable
from parallel_ad.backends.cpu.instructions.costs import cost_of
from parallel_ad.backends.cpu.tasks.schedule import HANDOVER_NS, Task

__all__ = [
    "HANDOVER_NS",
    "Executable",
    "NativeStage",
    "SplitExecutable",
    "Task",
    "cost_of",
    "tasks_by_runner",
]
