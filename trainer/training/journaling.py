"""Writes the journal's event for each call of `fit`: how the run is built, and what has changed since the last."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from trainer import keys
from trainer.core.fingerprints import fingerprint
from trainer.core.names import state_id
from trainer.core.redaction import redact
from trainer.engines.step import Step
from trainer.networks.bytecode import checksum, code_fingerprint
from trainer.registry.formatting import flatten_config
from trainer.registry.tree import Registry
from trainer.scheduling.hook_list import HookList
from trainer.storage.comparison import compare
from trainer.storage.encoding import is_dense
from trainer.storage.run_journal import Event, build_after, planned_configuration
from trainer.training import provenance
from trainer.training.checkpointer import ResumeChanges
from trainer.training.length import RunLength
from trainer.training.settings import canonical_path, settings_of

_NO_STRUCTURE = ("run.steps", "run.epochs", "run.threads", "run.accept_changes")


class Journaling:
    """A replay can follow a resume that changes settings or the length. After any other, the run counts as rebuilt."""

    def __init__(self, step: Step, registry: Registry, hooks: HookList, code: Mapping[str, str]) -> None:
        self._step = step
        self._registry = registry
        self._hooks = hooks
        self._code = code
        self._journal = registry[keys.JOURNAL]
        self._sources: dict[str, str] | None = None
        self._provenance: dict[str, Any] = {}
        self._at_end: tuple[dict[str, Any], int] | None = None  # the settings and tensors when the last `fit` ended

    # Between two calls of `fit` on the same objects.

    def note_end(self) -> None:
        self._at_end = (settings_of(self._registry), self._fingerprint())

    def changes_since_end(self) -> tuple[ResumeChanges, bool]:
        """Returns the settings that the program has changed, and whether it may have changed tensors too."""
        at_end, self._at_end = self._at_end, None
        if at_end is None:
            return ResumeChanges({}, {}, set()), True
        changes = compare(at_end[0], settings_of(self._registry), shared_only=True)
        return ResumeChanges({each.key: each.after for each in changes}, {}, set()), at_end[1] != self._fingerprint()

    def _fingerprint(self) -> int:
        step = self._step
        states = [] if step.strategy.is_sharded else [each.optimizer.state.values() for each in step.optimizers]
        moments = [value for each in states for state in each for value in state.values() if is_dense(value)]
        return hash((step.strategy.fingerprint(step.network), fingerprint(moments)))

    # As a `fit` begins.

    def begin(
        self, length: RunLength, changes: ResumeChanges, has_other_tensors: bool, config: str | None
    ) -> RunLength:
        """Adds the event, and returns the length that the schedules follow for now."""
        journal = self._journal
        earlier = build_after(journal.past)
        passive = tuple(f"hooks.{each.name}." for each in self._hooks if each.options.is_passive)
        is_changed = not all(path.startswith(passive) for path in changes.settings)
        is_first = not journal.past and not self._registry[keys.STEP]
        is_fork = bool(journal.past) and journal.past[-1]["kind"] == "fork"
        build = self._build(config)
        differences = compare(earlier.get("structure", {}), build["structure"])
        # A fork is built with its parent's last config, whose settings its planned resumes have yet to make.
        followed = {*changes.settings, *planned_configuration(journal.planned, self._registry[keys.STEP])}
        is_rebuilt = not {self._plain_path(each.key) for each in differences} <= set(map(self._plain_path, followed))
        is_rebuilt = is_rebuilt or has_other_tensors or build["processor"] != earlier.get("processor")
        length_now = self._length_in_force(length, earlier)
        own_keys = set(map(self._plain_path, {*changes.settings, *(changes.overridden if is_fork else ())}))
        self._unplan(own_keys, has_changed=is_rebuilt or is_changed)
        details = {"length": length_now.as_list(), "values": changes.settings, "configured": changes.configured}
        details |= {field: value for field, value in build.items() if earlier.get(field) != value}
        journal.add("start" if is_first else "resume", self._registry[keys.STEP], rebuilt=is_rebuilt, **details)
        return length_now

    def _length_in_force(self, given: RunLength, earlier: Mapping[str, Any]) -> RunLength:
        """If planned resumes lead to the given length, the earlier one holds until they come."""
        planned = [event for event in self._journal.planned if "length" in event]
        if planned and planned[-1]["length"] == given.as_list() and "length" in earlier:
            return RunLength.from_list(earlier["length"])
        for event in planned:
            del event["length"]
        return given

    def _unplan(self, paths: Collection[str], has_changed: bool) -> None:
        """Keeps planned events from overwriting the settings at `paths`, or what timed hooks make of another run."""
        for event in self._journal.planned:
            if event["kind"] == "wrote" and has_changed:
                event["values"] = {}
            for field in ("values", "configured"):
                if field in event:
                    event[field] = {key: value for key, value in event[field].items() if not self._names(key, paths)}
            if "optimizer.lr" in paths:
                event.pop("rate_factor", None)

    def _names(self, pattern: str, paths: Collection[str]) -> bool:
        matches = (pattern, *self._registry.select(pattern)) if paths else ()
        return any(self._plain_path(each) in paths for each in matches)

    def _plain_path(self, key: str) -> str:
        """Returns one spelling for a setting, which an optimizer has both as its own and as its default group's."""
        return canonical_path(self._registry, key).replace(".groups.default.", ".")

    def _build(self, config: str | None) -> Event:
        registry = self._registry
        sets = registry.select("data.*.self")
        if self._sources is None:
            self._sources = self.source_texts()
            self._provenance = {
                "sources": provenance.source_names(self._sources),
                "git": provenance.git_commit(self._sources),
                "versions": provenance.library_versions(),
                "processor": provenance.processor_of(self._step.precision.device),
            }
        return self._provenance | {
            "structure": self.structure(),
            "config": config,
            "workers": registry[keys.WORKERS].count,
            "threads": torch.get_num_threads(),
            "data": {path.removesuffix(".self"): data.digest for path, data in sets.items()},
        }

    def structure(self) -> dict[str, Any]:
        """Returns, as texts, all that says how the run is built."""
        flat = flatten_config(redact(self._registry[keys.CONFIG]))
        found = {key: value for key, value in flat.items() if key not in _NO_STRUCTURE}
        found["workers"] = self._registry[keys.WORKERS].count
        found |= {f"hook {each.name}": state_id(each.hook) for each in self._hooks if not each.options.is_passive}
        found |= {f"the code of {name}": text for name, text in self._code.items()}
        for each in self._step.optimizers:
            if each.schedule:
                parts = [code_fingerprint(part) if callable(part) else part for part in vars(each.schedule).values()]
                found[f"the schedule of {each.name}"] = f"{type(each.schedule).__name__} {checksum(parts)}"
        return {key: str(value) for key, value in found.items()}

    def source_texts(self) -> dict[str, str]:
        sets = self._registry.select("data.*.self").values()
        hooks = [each.hook for each in self._hooks]
        return provenance.source_texts(provenance.user_objects(self._step, sets, hooks))

    def copy_sources(self) -> None:
        if self._sources and (folder := self._registry[keys.FOLDER]):
            provenance.copy_sources(folder, self._sources)
