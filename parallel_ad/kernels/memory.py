"""Reuses freed arrays' memory. Asking the system again costs a page fault for every 4 KiB."""

from parallel_ad.native import extension


class recycling:
    """In this block, NumPy takes memory from the extension's pool, aligned for SIMD."""

    __slots__ = ("_previous",)

    def __enter__(self) -> None:
        self._previous = extension.set_allocator(extension.recycling_allocator)

    def __exit__(self, *_: object) -> None:
        extension.set_allocator(self._previous)
