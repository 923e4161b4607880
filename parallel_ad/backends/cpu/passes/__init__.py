"""Rewrites of a program, each a function from program to program."""

from parallel_ad.backends.cpu.passes.batch_products import batch_products
from parallel_ad.backends.cpu.passes.dead_code import drop_dead_code
from parallel_ad.backends.cpu.passes.fuse_addends import fuse_addends
from parallel_ad.backends.cpu.passes.pack_matrices import pack_for_tiles, pack_matrices
from parallel_ad.backends.cpu.passes.regions import separate_regions
from parallel_ad.backends.cpu.passes.share_loops import share_loops

#: Before code is generated, after that, and after the program is cut into tiles.
EARLY_PASSES = (drop_dead_code, batch_products, pack_matrices, share_loops)
PASSES = (fuse_addends,)
LATE_PASSES = (pack_for_tiles, separate_regions)
