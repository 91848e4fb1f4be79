"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal

from zerotrain.secrets.redaction import redact


@dataclass
class Finding:
    """A "warning" costs speed or a feature, and what is "absent" is optional. Only "failed" stops a job."""

    check: str
    status: Literal["ok", "absent", "warning", "failed"]
    detail: str
    fix: str | None = None

    def __post_init__(self) -> None:
        # People paste the report when they ask for help.
        self.detail = redact(self.detail)
