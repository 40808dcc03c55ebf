"""An answer that is a list of blocks, as Anthropic's and the Responses API's are."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from ..chat.parsing import Call
from ..engine.reply import Piece, Reply
from .exchange import Answer

Kind = Literal["reasoning", "text", "call"]
NOT_TEXT = "[something that isn't text was left out here]"  # A tool's picture mustn't end an agent's whole chat.
_NO_CALL = Call("", "", "")


@dataclass
class Block:
    kind: Kind
    index: int
    call: Call = _NO_CALL
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockAnswer(Answer):
    """A subclass says how a block starts, grows and ends, and gives the whole."""

    def __init__(self, reply: Reply) -> None:
        self.reply, self.blocks = reply, list[Block]()

    @abc.abstractmethod
    def started(self, block: Block) -> Iterator[bytes]: ...

    @abc.abstractmethod
    def grown(self, block: Block, text: str) -> Iterator[bytes]: ...

    @abc.abstractmethod
    def ended(self, block: Block) -> Iterator[bytes]: ...

    @abc.abstractmethod
    def summary(self) -> Any:
        """The whole answer, from the blocks so far."""

    def piece(self, index: int, piece: Piece) -> Iterator[bytes]:
        for block, text in self._added(piece):
            if len(block.parts) == 1:
                yield from self.ended(self.blocks[-2]) if block.index else ()
                yield from self.started(block)
            yield from self.grown(block, text)

    def last_block_ended(self) -> Iterator[bytes]:
        return self.ended(self.blocks[-1]) if self.blocks else iter(())

    def whole(self) -> Any:
        for piece in self.reply.pieces:
            list(self._added(piece))
        return self.summary()

    def _added(self, piece: Piece) -> Iterator[tuple[Block, str]]:
        additions = [(Block("reasoning", 0), piece.reasoning), (Block("text", 0), piece.text)]
        for block, text in (*additions, *((Block("call", 0, call), call.arguments) for call in piece.calls)):
            if text:
                if block.kind == "call" or not self.blocks or self.blocks[-1].kind != block.kind:
                    block.index = len(self.blocks)
                    self.blocks.append(block)
                self.blocks[-1].parts.append(text)
                yield self.blocks[-1], text
