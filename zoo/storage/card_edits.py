"""User edits to a model card, local or on the Hub: notes, and metadata such as `license`."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from zoo.storage.agent_config import CARD

NOTES_MARKER = "<!-- zoo writes the text above. What you add below this line is kept. -->"
GENERATED_KEYS = ("library_name", "pipeline_tag", "tags", "model-index")


@dataclass(frozen=True)
class CardEdits:
    metadata: dict[str, Any] = field(default_factory=dict)
    tags: tuple[str, ...] = ()
    notes: str = ""
    pushed_digest: str = ""
    """The digest of the local notes at the last push, which shows which side has changed since."""

    @classmethod
    def parse(cls, card: str) -> CardEdits:
        """Extract the edits from a card. All text of a README that zoo didn't write counts as notes."""
        metadata: dict[str, Any] = {}
        if header := re.match(r"\s*---\n(.*?)^---[ \t]*$", card, re.S | re.M):
            with suppress(yaml.YAMLError, ValueError, RecursionError):
                if isinstance(parsed := yaml.safe_load(header[1]) or {}, dict):
                    metadata, card = parsed, card[header.end() :]
        *generated, notes = re.split(rf"(?m)^{re.escape(NOTES_MARKER)}[ \t]*$", card, maxsplit=1)
        # The title has the tags of the algorithm and the environment, which a new agent replaces.
        title_words = "".join(generated).strip().partition("\n")[0].replace("`", "").split()
        tags = metadata["tags"] if isinstance(metadata.get("tags"), list) else []
        digest = re.search(r"(?m)^<!-- notes (\w+) -->$", "".join(generated))
        user_metadata = {key: value for key, value in metadata.items() if key not in GENERATED_KEYS}
        user_tags = tuple(tag for tag in tags if isinstance(tag, str) and tag not in title_words)
        return cls(user_metadata, user_tags, notes.strip(), digest[1] if digest else "")

    def merge(self, remote: CardEdits) -> CardEdits:
        """Merge these local edits with those on the Hub. If both sides changed their notes, keep both."""
        if _digest_notes(remote.notes) == remote.pushed_digest and self.notes:
            notes = self.notes
        elif _digest_notes(self.notes) == remote.pushed_digest or self.notes in remote.notes:
            notes = remote.notes
        else:
            notes = self.notes if remote.notes in self.notes else f"{remote.notes}\n\n{self.notes}"
        digest = _digest_notes(self.notes) if self.notes else ""
        return CardEdits(self.metadata | remote.metadata, (*remote.tags, *self.tags), notes, digest)

    def format_footer(self) -> str:
        blocks = [self.pushed_digest and f"<!-- notes {self.pushed_digest} -->", NOTES_MARKER, self.notes]
        return "\n\n".join(filter(None, blocks))


def read_card(directory: Path) -> str:
    path = directory / CARD
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""


def _digest_notes(notes: str) -> str:
    return hashlib.sha256(notes.encode()).hexdigest()[:12]
