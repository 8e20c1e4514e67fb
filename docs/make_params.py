"""Prints params.md, the reference of every built-in class. `make docs` runs this."""

import importlib

import trainer
from trainer.config import describing, imports
from trainer.config.schema import fields_of

SECTIONS = {
    "The experiment": ("runs", "partitioning", "checkpoints", "writers"),
    "Learners": ("learners",),
    "Optimizers": ("optimizers",),
    "Schedules": ("schedules",),
    "Data": ("data",),
    "Models": ("models",),
    "Layers": ("layers",),
}


def cell(text: str) -> str:
    return text.replace("|", "\\|")


def describe(cls: type, described: dict[type, None]) -> list[str]:
    """Returns a class's section, after those of any bases that it takes params from."""
    if cls in described:
        return []
    described[cls] = None
    bases = [base for base in cls.__bases__ if hasattr(base, "__dataclass_fields__")]
    bases = [base for base in bases if base.__module__.startswith("trainer.") and fields_of(base)]
    lines = [line for base in bases for line in describe(base, described)]
    lines += [f"### {cls.__name__}", "", describing.summary_of(cls), ""]
    if bases:
        links = " and ".join(f"[{base.__name__}](#{base.__name__.lower()})" for base in bases)
        lines += [f"It has the params of {links}.", ""]

    def row(name: str, field: object) -> str:
        default = describing.value_text(field.default_value())
        return f"| `{name}` | `{cell(default)}` | {cell(str(field.type))} | {cell(field.doc)} |"

    inherited = {row(*item) for base in bases for item in describing.shown_fields(base).items()}
    rows = [row(*item) for item in describing.shown_fields(cls).items()]
    if own := [line for line in rows if line not in inherited]:
        lines += ["| Param | Default | Type | Meaning |", "|---|---|---|---|", *own, ""]
    return lines


def main() -> None:
    importlib.import_module("trainer.layers")
    classes = {
        "Experiment": trainer.Experiment,
        **dict(sorted(imports.built_in_classes(object).items())),
    }
    lines = ["# Params reference", "", "Generated from the code by `make docs`.", ""]
    described: dict[type, None] = {}
    for title, packages in SECTIONS.items():
        lines += [f"## {title}", ""]
        for cls in classes.values():
            if cls.__module__.split(".")[1] in packages:
                lines += describe(cls, described)
    print("\n".join(lines).rstrip())


if __name__ == "__main__":
    main()
