"""Writes the table of functions in docs/functions.md. Run it after adding a function."""

import sys
from collections import defaultdict
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "functions.md"
MARK = "counts once.\n\n"
NEWER = {"matvec", "vecmat", "unstack", "cumulative_sum", "cumulative_prod", "top_k", "minmax"}


def names_by_module(records, gradient):
    import parallel_ad as pad

    public = {
        getattr(module, name): f"{module.__name__}.{name}"
        for module in (pad.integrate, pad.linalg, pad.optimize, pad.sparse, pad.special, pad.nn)
        for name in module.__all__
    }
    modules = defaultdict(set)
    for record in records:
        module, _, name = public.get(record.key, record.name).rpartition(".")
        listed = record.key in public or module.startswith(("numpy", "scipy"))
        # Leaving out what only newer NumPy has keeps the page the same for every version.
        if listed and record.gradient == gradient and name not in NEWER:
            modules[module].update([name] * (record.alias_of is None))
    return {module: sorted(names) for module, names in sorted(modules.items()) if names}


def current_page(records):
    lines = []
    for gradient, title in ((True, "differentiable"), (False, "with no gradient, or a zero one")):
        modules = names_by_module(records, gradient)
        lines += [f"### {sum(map(len, modules.values()))} {title}", ""]
        lines += ["| Module | Functions |", "|---|---|"]
        lines += [f"| `{module}` | `{'`, `'.join(names)}` |" for module, names in modules.items()]
        lines.append("")
    return PAGE.read_text("utf-8").partition(MARK)[0] + MARK + "\n".join(lines)


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])
    from ops.records import all_records

    PAGE.write_text(current_page(all_records().values()), "utf-8")
