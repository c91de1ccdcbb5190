"""Finds the moves and states in what a chat model wrote. It never looks at the right answer."""

import itertools
import re
import unicodedata

from hybrid_jax.tasks import puzzles
from hybrid_jax.tasks.traced import MAX_DEPTH, Answer, Move, State, Step, TracedTask

MAX_CHARACTERS = 2**20

_ILLEGAL = (-1,)
_NUMBER = r"\d{1,30}"
# A token limit may cut off the closing tag, and a chat template may supply the opening one.
_REASONING = re.compile(r"<think(?:ing)?>.*?(?:</think(?:ing)?>|\Z)", re.DOTALL | re.IGNORECASE)
_UNOPENED_REASONING = re.compile(r"\A.*</think(?:ing)?>", re.DOTALL | re.IGNORECASE)
_PAPER_SWAP = re.compile(r"swap\\?_\{?(\d{2,6})\b\}?")
_LATEX_COMMA = re.compile(r"\{,\}")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")  # From a terminal.
_FENCED = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
_PROGRAM = re.compile(r"^[ \t]*(?:def |for |while |import |print\()", re.MULTILINE)
_PLACEHOLDER = re.compile(r"answer: ?<(?:state|moves)>")
_DECORATION = re.compile(
    r"\\(?:text|mathbf|mathrm|texttt|left|right)\b|\\[()\[\],;]|[*`$\"']|_(?=\{?\d)"
)
_ARROW = re.compile(r"-{1,2}>|=>|[→⇒⟶]|\\(?:to|[rR]ightarrow)\b")
_STEP = re.compile(
    rf"^[ \t#>|•-]{{0,8}}(?:(?:after )?(?:step|move) ?#?({_NUMBER})\b[:.)]?"
    rf"|({_NUMBER})(?:[.):](?!\d)| ?\|))",
    re.MULTILINE,
)
_FINAL = re.compile(
    r"(?<!/)\banswer\b|\\boxed|\bfinal[ _](?:state|value|result|number|list|string)s?\b"
)
# A mention of the answer states it only if one of these follows.
_STATEMENT_START = re.compile(
    r"(?= [\[(s]?\d)|(?: (?:(?:after|of|to|for|in) |\()[^\n.:=]{0,80}?)?"
    r"(?: ?[:=>{]| (?:is|are|was|(?:would|will|should|must) be)\b:?| ?(?=\n))"
)
_STATEMENT_END = re.compile(r"[.!?](?:\s|\Z)|\n ?\n|</")
_VALUE_START = re.compile(r"[\s{(\[]*+(?:\\boxed\{)?(?:state )?(?:[a-z] ?[=:] ?|[sq]\{?|-)?\d")
_REMARK = re.compile(
    r"(?<=[\d\]})])(?: ?\(|;(?! ?\w ?[=:])|,? [-–—] (?=[a-z]{2})"
    r"|,? (?!(?:mod|modulo|and|or|times|plus|minus)\b)[a-z]{2})"
)
_STEP_REFERENCE = re.compile(r"\b\d{1,30} (?:steps|moves)\b|(?<=[a-z] )(?:step|move) \d{1,30}\b")
_SWAP_LINE = re.compile(r"\W*+(?:\d{1,30}\W++)?(?:then |and )?(?:swap|\d|\Z)")
_SWAP = re.compile(
    rf"swap(?:ping|s)?[ :(\[]{{0,3}}(?:(?:the )?(?:items |elements )?(?:at |in )?positions? )?"
    rf"({_NUMBER})(?: ?, ?| and | with | ?<?-> ?| ?↔ ?|-| )(?:position )?({_NUMBER})\)?"
    rf"|(?<!\d)({_NUMBER}) ?(?:<->|↔) ?({_NUMBER})"
)
_RUN = re.compile(rf"(?<!\w)(?<!\d\.){_NUMBER}(?:(?: ?,\s*| ){_NUMBER})*(?!\w|\.\d)")
_AMOUNT = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d{1,30})(?:\.\d{1,30})?+(?!\w)")
_MODULUS = re.compile(rf"(?:\bmod(?:ulo)?|%) ?\(?{_AMOUNT.pattern}(?:\^\{{?\d+)?")
_RESULT = re.compile(r"->|=|≡|\||\b(?:is|gives|gets?|becomes|yields|result|state|value)\b")
_AFTER_ARROW = re.compile(r"(?<!<)->")


def parse_answer(task: TracedTask, text: str) -> Answer:
    """Takes Markdown, LaTeX, JSON, tables and prose. A restated step replaces the first."""
    text = _UNOPENED_REASONING.sub("", _REASONING.sub("", text))
    if len(text) > MAX_CHARACTERS:
        return Answer([], None)
    text = unicodedata.normalize("NFKC", _COLOUR.sub("", text)).casefold()
    # What a program would print is not an answer, and neither is the form that the prompt shows.
    text = _FENCED.sub(lambda block: "" if _PROGRAM.search(block[0]) else block[0], text)
    text = _LATEX_COMMA.sub(",", _PAPER_SWAP.sub(_rewrite_paper_swap, text))
    text = _ARROW.sub("->", _PLACEHOLDER.sub("", _DECORATION.sub("", text)))
    text = re.sub(r"[^\S\n]+", " ", text)
    steps, statements = _steps(task, text), _find_statements(text)[::-1]
    if steps:
        statements = [_STEP.split(x, maxsplit=1)[0] for x in statements]

    if task.plans:
        listed = next(filter(None, map(_read_plan, statements)), [])
        if listed and listed != [step.move for step in steps]:
            steps = []
        steps = steps or [Step(move, None) for move in listed or _swaps(text)]
        return Answer(steps, steps[-1].state if steps else None)
    for statement in statements:
        final = _read_stated_state(task, statement)
        # A stated value that is no state is not replaced by one from elsewhere in the text.
        if final or _VALUE_START.match(statement):
            return Answer(steps, final)
    final = next((step.state for step in reversed(steps) if step.state is not None), None)
    if not steps and not _STEP.search(text):
        last_line = text.strip().rpartition("\n")[2]
        final = _state(task, last_line, bare=bool(re.fullmatch(r"[\d,. ]+", last_line)))
    return Answer(steps, final)


def _rewrite_paper_swap(match: re.Match[str]) -> str:
    """The paper joins two positions that count from 0: `swap_910` is "swap 10 11"."""
    middle = len(match[1]) // 2
    return f"swap {int(match[1][:middle]) + 1} {int(match[1][middle:]) + 1}"


def _find_statements(text: str) -> list[str]:
    """Returns the text after each phrase such as "Answer:", up to the next one."""
    starts = [
        (mention.start(), start.end())
        for mention in _FINAL.finditer(text)
        if (start := _STATEMENT_START.match(text, mention.end()))
    ]
    ends = [*(mention for mention, _ in starts[1:]), len(text)] if starts else []
    return [text[start:end] for (_, start), end in zip(starts, ends, strict=True)]


def _read_stated_state(task: TracedTask, statement: str) -> State | None:
    """Reads the first line, or else the first sentence, without any remark after the value."""
    statement = re.sub(r"\A[^\d\n]{0,80}:(?= ?\n)", "", statement).strip()
    sentence = _STEP_REFERENCE.sub("", _STATEMENT_END.split(statement, maxsplit=1)[0])
    lines = sentence.split("\n")
    for text in (lines[0], sentence if task.state_shape[0] > 1 else ""):
        value, *remark = _REMARK.split(text, maxsplit=1)
        # In "correct after 2 checks", the number is a part of a remark.
        if (not remark or _VALUE_START.match(value)) and (state := _state(task, value, bare=True)):
            return state
    return None


def _read_plan(statement: str) -> list[Move]:
    """Reads the first line that has moves, and the lines after it that start with one."""
    lines = itertools.dropwhile(lambda line: not _SWAP.search(line), statement.splitlines())
    return _swaps("\n".join([next(lines, ""), *itertools.takewhile(_SWAP_LINE.match, lines)]))


def _steps(task: TracedTask, text: str) -> list[Step]:
    """From numbered passages, or failing those from the lines that have an arrow."""
    marks = list(_STEP.finditer(text))
    ends = [*(mark.start() for mark in marks[1:]), len(text)] if marks else []
    passages = {
        int(mark[1] or mark[2]): _FINAL.split(text[mark.end() : end], maxsplit=1)[0]
        for mark, end in zip(marks, ends, strict=True)
    }
    arrows = (line for line in text.splitlines() if _AFTER_ARROW.search(line))
    passages = passages or dict(enumerate(arrows, 1))
    found = {n: _step(task, passage) for n, passage in passages.items() if 1 <= n <= 2 * MAX_DEPTH}
    if task.plans:
        return [step for _, step in sorted(found.items()) if step.move is not None]
    last = max((n for n, step in found.items() if step.state is not None), default=0)
    return [found.get(n, Step(None, None)) for n in range(1, last + 1)]


def _step(task: TracedTask, passage: str) -> Step:
    moves = _swaps(passage) if task.plans else []
    # The first paragraph that has a state: later ones may be remarks on the whole.
    states = (_state(task, _SWAP.sub(";", x), bare=False) for x in passage.split("\n\n"))
    return Step(moves[0] if moves else None, next(filter(None, states), None))


def _swaps(text: str) -> list[Move]:
    pairs = (sorted(int(x) for x in groups if x) for groups in _SWAP.findall(text))
    return [(low - 1,) if high == low + 1 else _ILLEGAL for low, high in pairs]


def _state(task: TracedTask, text: str, bare: bool) -> State | None:
    """The last in the text. Unless `bare`, a lone number must be marked as a result."""
    length, text = task.state_shape[0], _STEP_REFERENCE.sub("", text)
    if bare and re.search(r"\d[\]}]? or ", text):  # Several answers are none.
        return None
    if isinstance(task, puzzles.AutomatonRun):
        named = re.findall(rf"\b(?:[sq]\{{?|state:? |(?<=-> ))({_NUMBER})\b", text)
        if bare and not named:
            named = re.findall(rf"\b{_NUMBER}\b", text)
        if re.search(r"\d\.\d", text):
            return None
        return (int(named[-1]),) if named else None
    if isinstance(task, puzzles.ArithmeticChain):
        *before, after = _RESULT.split(_MODULUS.sub("", text).rstrip(" |\n"))
        amounts = _AMOUNT.findall(after) if before or bare else []
        if not amounts or (bare and len(amounts) > 1):
            return None
        whole, _, fraction = amounts[0].replace(",", "").partition(".")
        if int(whole) < 0 or int(fraction or 0):
            return _ILLEGAL
        return tuple(map(int, str(int(whole)).zfill(length)))
    if isinstance(task, puzzles.VariableTrace):
        values = dict(re.findall(rf"\b([a-z]) ?[=:] ?({_NUMBER})\b(?! ?[-+%] ?\d|\.\d)", text))
        if values.keys() >= set(task.names):
            return tuple(int(values[name]) for name in task.names)
    for run in reversed(_RUN.findall(text)):
        numbers = re.findall(r"\d+", run)
        entries = numbers if len(numbers) == length else "".join(numbers)
        if len(entries) == length:
            state = tuple(map(int, entries))
            # Prompts number a permutation's items from 1, and the paper from 0.
            return tuple(x - 1 for x in state) if task.plans and 0 not in state else state
    return None
