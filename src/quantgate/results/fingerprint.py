"""What must be the same for two runs to be comparable."""

from collections.abc import Mapping
from typing import Any, Self

from msgspec import Struct, json

from quantgate.matrix.sampling import Sampling


class Fingerprint(Struct, frozen=True):
    # The version of the rules that turn answers into figures.
    scorer: int | str
    tokenizer: str
    sampling: dict[str, Any]
    # A hash of each prompt's token ids, by the prompt's id.
    prompts: dict[str, str]

    @classmethod
    def of(
        cls, scorer: int | str, tokenizer: str, sampling: Sampling, prompts: dict[str, str]
    ) -> Self:
        # Through JSON, so that it equals the one that was stored.
        return cls(scorer, tokenizer, json.decode(json.encode(sampling)), prompts)

    def differences(self, now: "Fingerprint") -> list[str]:
        found = []
        if self.scorer != now.scorer:
            found.append(f"scorer version {self.scorer} -> {now.scorer}")
        if self.tokenizer != now.tokenizer:
            found.append("the tokenizer's vocabulary changed")
        found += changes(self.sampling, now.sampling)
        for what, ids in {
            "added": [i for i in now.prompts if i not in self.prompts],
            "removed": [i for i in self.prompts if i not in now.prompts],
            "with other token ids or answers (the text or the chat template changed)": [
                i for i, ids in now.prompts.items() if self.prompts.get(i, ids) != ids
            ],
        }.items():
            if ids:
                more = f" and {len(ids) - 3} more" if len(ids) > 3 else ""
                found.append(f"prompts {what}: {', '.join(map(repr, ids[:3]))}{more}")
        return found


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [
        f"{key}: {before.get(key, 'unset')} -> {after.get(key, 'unset')}"
        for key in {**before, **after}
        if before.get(key) != after.get(key)
    ]
