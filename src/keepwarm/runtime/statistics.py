"""Running totals. The engine's thread writes them, and any thread may read them."""

from dataclasses import dataclass


@dataclass
class Statistics:
    batches: int = 0
    prefill_tokens: int = 0  # evaluated for requests, cancelled ones included
    generated_tokens: int = 0
    idle_prefill_tokens: int = 0
    idle_prefill_seconds: float = 0.0
    cancelled: int = 0
    parked: int = 0
    failed: int = 0
