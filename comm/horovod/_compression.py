from typing import Any


class Compressor:
    """Shrinks a tensor for the length of a call. This one, the interface, leaves it as it is."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """Returns what to send, and whatever `decompress` needs."""
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor
