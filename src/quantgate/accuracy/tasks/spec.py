"""The keys that every task takes. A task with more keys subclasses `TaskSpec`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from msgspec import Meta, structs

from quantgate.config.options import option
from quantgate.config.parse import resolve_path, resolve_source
from quantgate.config.schema import Count, Name, Sampled, Text
from quantgate.config.variant import check_template_kwargs
from quantgate.data.prompts import read_template
from quantgate.errors import InputError

Keys = dict[str, Any]
Options = Mapping[str, Mapping[str, Any]]


class TaskSpec(Sampled, frozen=True, kw_only=True):
    """A task whose score is gated. It also takes the prompt keys and the sampling keys."""

    #: A built-in task, or a name for one of your own.
    name: Name
    #: A built-in task, to list it again under another `name`, or `lm_eval:` and one of lm-eval's.
    task: Text | None = None
    #: A file, a folder or a data set on the Hub. Unset, the task's published set.
    data: Text | None = None
    #: The configuration of that data set.
    data_config: Text | None = None
    #: Its split.
    split: Text | None = None
    #: Uses only this many items.
    limit: Count | None = None
    #: How many answers each item gets, up to 1,000. Number N is seeded with `seed` plus N.
    runs: Annotated[int, Meta(ge=1, le=1000)] = 1
    #: The drop that a pass must rule out on this task, in place of that under `[accuracy]`.
    max_drop: Annotated[float, Meta(gt=0, le=1)] | None = None
    #: The longest answer. Unset, 1,024; 2,048 for MATH-500 and GPQA; 512 for translation; 256 for
    #: tool calls and your own tasks; an lm-eval task's own.
    max_tokens: Count | None = None
    #: Ends an answer before any of these texts.
    stop: tuple[Text, ...] = ()
    #: A system message.
    system: Text | None = None
    #: Whether the chat template is used.
    chat: bool = True

    # Whether `data` is required, because the task has no data set of its own.
    needs_data: ClassVar[bool] = False
    # The keys that name a file, a folder or a data set on the Hub, and those that are always local.
    source_keys: ClassVar[tuple[str, ...]] = ("data",)
    path_keys: ClassVar[tuple[str, ...]] = ()
    # Options that set a subclass's keys. `score` and `compare` take only the grading options.
    options: ClassVar[Options] = {}
    grading_options: ClassVar[Options] = {}

    def check(self) -> None:
        """Raise `InputError` if a key is missing or invalid."""
        if self.needs_data and not self.data:
            raise InputError("it needs `data`: a file, a folder or a data set on the Hub")
        self.sampling_with()
        check_template_kwargs(self.chat_template_kwargs)

    def expand(self) -> list[Self]:
        """The tasks that this table stands for. If several, each is named NAME-SOMETHING."""
        return [self]

    @property
    def task_count(self) -> int:
        """How many tasks `expand` gives. This works on a table that has not been checked."""
        return 1

    def resolve_paths(self, base: Path) -> Self:
        keys = {key: value for key, value in structs.asdict(self).items() if value}
        sources = {k: resolve_source(keys[k], base, k) for k in self.source_keys if k in keys}
        paths = {k: str(resolve_path(keys[k], base)) for k in self.path_keys if k in keys}
        return structs.replace(self, **sources, **paths)

    @classmethod
    def keys_from_options(cls, given: Mapping[str, Any], cwd: Path) -> Keys:
        """Convert option values to keys. Paths are relative to `cwd`, not to the matrix file."""
        keys = dict(given)
        for key, value in given.items():
            # A path with a placeholder does not exist until `expand` has filled it in.
            if key in cls.path_keys or (key in cls.source_keys and "{" in value):
                keys[key] = str(resolve_path(value, cwd))
            elif key in cls.source_keys:
                keys[key] = resolve_source(value, cwd, key)
        return keys

    @classmethod
    def keys_for_grading(cls, file: Path, given: Mapping[str, Any]) -> Keys:
        """The keys with which to grade an output file. Grading needs no input data."""
        return {**given, "data": str(file.absolute())}


class TemplateSpec(TaskSpec, frozen=True, kw_only=True):
    """The keys of a task whose prompt template the user can write."""

    #: The prompt, with placeholders in braces.
    template: Text | None = None
    #: A file that holds the prompt, in place of `template`.
    template_file: Text | None = None

    path_keys = ("template_file",)
    options: ClassVar[Options] = {
        "template-file": option("a prompt template, for translation or a task of your own", "FILE")
    }

    def check(self) -> None:
        if self.template and self.template_file:
            raise InputError("give `template` or `template_file`, not both")
        super().check()

    def template_text(self) -> str | None:
        return read_template(Path(self.template_file)) if self.template_file else self.template

    @classmethod
    def keys_from_options(cls, given: Mapping[str, Any], cwd: Path) -> Keys:
        keys = super().keys_from_options(given, cwd)
        return {**keys, "template": None} if "template_file" in keys else keys
