"""How a compiled function's calls ran, and why, for `explain`."""

from collections import Counter

from parallel_ad.runtime import sync

_MOST_REASONS = 16


class History:
    def __init__(self) -> None:
        # Guards the counts.
        self._lock = sync.make_lock()
        self._ways: dict[str, int] = dict.fromkeys(("replayed", "followed", "eager"), 0)
        self._recorded = self._plans = 0
        self._reasons: Counter[tuple[str, object]] = Counter()

    def note(self, way: str, why: object = None, calls: int = 1) -> None:
        with self._lock:
            self._ways[way] += calls
            if why and ((way, why) in self._reasons or len(self._reasons) < _MOST_REASONS):
                self._reasons[way, why] += calls

    def note_recording(self, plans: int) -> None:
        with self._lock:
            self._recorded += 1
            self._plans += plans

    def text(self, name: str) -> str:
        with self._lock:
            ways, reasons = dict(self._ways), self._reasons.most_common()
        lines = [f"{name}: {_counted(sum(ways.values()), 'call')}"]
        for way, count in ways.items():
            lines.append(f"  {way}: {count}")
            lines += [f"    {n} because it {why}" for (own, why), n in reasons if own == way]
        lines.append(
            f"  recorded: {_counted(self._recorded, 'call')}, {_counted(self._plans, 'plan')}"
        )
        return "\n".join(lines)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
