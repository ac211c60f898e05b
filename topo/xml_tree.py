"""Parses XML into elements that know their lines. No entity is declared, so none is expanded."""

import re
from dataclasses import dataclass, field
from xml.parsers import expat

from accl.errors import InvalidArgumentError
from accl.topo.text import MAX_DEPTH, fault

_START = re.compile(r"\s*<(\?xml|!--|!DOCTYPE|system\b)")
_CUT_OFF = (expat.errors.XML_ERROR_NO_ELEMENTS, expat.errors.XML_ERROR_UNCLOSED_TOKEN)


@dataclass
class Element:
    tag: str
    attributes: dict[str, str]
    line: int
    children: list["Element"] = field(default_factory=list)

    def get(self, name: str) -> str:
        return self.attributes.get(name, "").strip()

    def all(self, tag: str) -> list["Element"]:
        return [child for child in self.children if child.tag == tag]


def starts_document(line: str) -> bool:
    return bool(_START.match(line))


def parse_tree(lines: list[str]) -> Element:
    """The root element. What stands above and below the document, such as a prompt, is skipped."""
    skipped = next((i for i, line in enumerate(lines) if starts_document(line)), None)
    if skipped is None:
        raise InvalidArgumentError("it is not NCCL topology XML, which starts with <system>")
    parser = expat.ParserCreate()
    top = Element("", {}, 0)
    open_elements = [top]

    def line() -> int:
        return skipped + parser.CurrentLineNumber

    def start(tag: str, attributes: dict[str, str]) -> None:
        if len(open_elements) > MAX_DEPTH:
            raise fault(line(), f"elements are nested past the limit of {MAX_DEPTH}")
        if tag == "system" and len(open_elements) > 1:
            raise fault(line(), "<system> starts again before it has ended; is the first cut off?")
        element = Element(tag, attributes, line())
        open_elements[-1].children.append(element)
        open_elements.append(element)

    def refuse_doctype(*_: object) -> None:
        raise fault(line(), "a DOCTYPE is not allowed, since it could declare entities")

    parser.StartElementHandler = start
    parser.EndElementHandler = lambda _: open_elements.pop()
    parser.StartDoctypeDeclHandler = refuse_doctype
    try:
        parser.Parse("\n".join(lines[skipped:]).strip(), True)
    except expat.ExpatError as error:
        problem, at = expat.ErrorString(error.code), skipped + error.lineno
        if not top.children or len(open_elements) > 1:
            what = "is cut off" if problem in _CUT_OFF else f"is not well formed: {problem}"
            raise fault(at, f"the XML {what}") from None
        if "<system" in "\n".join([lines[at - 1][error.offset :], *lines[at:]]):
            raise fault(at, "a second <system> follows; keep one machine in a file") from None
    return top.children[0]
