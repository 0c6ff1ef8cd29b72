"""Poses a recall task in English, for a model that was trained on text. The words and sentences are model-written.

    A bus went by. The code for otter is 4821. The code for lamp is 1930. The tea was cold. The code for otter is

A sequence asks for one key, since text would have to show each answer before the next question, and so give hints.
"""

import numpy as np

from lit_tidegsa.data.recall.config import READS, TaskConfig, chance
from lit_tidegsa.data.recall.tasks import RandomStream, draw_facts
from lit_tidegsa.evaluate.finding import NotApplicable
from lit_tidegsa.evaluate.recall.quiz import Cell, DoesNotFit, Quiz
from lit_tidegsa.evaluate.scoring import opening_of
from lit_tidegsa.evaluate.subject import Subject

KEYS = """
    acorn anchor apple arrow badger bamboo banner barrel basket beetle bell blanket bottle bridge bucket butter
    cabin camel candle canyon carpet carrot castle cherry chimney clock copper cotton crown desert dolphin dragon
    eagle engine falcon feather fiddle forest fossil garlic ginger glacier glove goose granite hammer harbor helmet
    honey island ivory jacket jungle kettle ladder lagoon lamp lemon lizard magnet maple marble meadow mirror
    monkey needle oak ocean olive onion orange otter oyster paddle panda parrot pebble pencil pepper piano
    pillow planet pocket potato pumpkin rabbit radish ribbon river rocket saddle salmon shadow shovel silver spider
    spoon statue sugar table temple thunder tiger timber tomato tower trumpet tulip tunnel turtle umbrella valley
    velvet violin volcano wagon walnut whale wheat whistle willow window winter wizard wolf wool yacht zebra
""".split()  # noqa: SIM905
CODES = range(1000, 10_000)
FILLER = (
    " A bus went by.",
    " The tea was cold.",
    " Nobody said much.",
    " It began to rain.",
    " Someone shut the door.",
    " The shop was still open.",
    " They waited a while longer.",
    " A dog barked down the street.",
    " The news came on at noon.",
    " She read the letter again.",
    " He went out for some bread.",
    " The train was late that day.",
)
_STATEMENT = _QUESTION = " The code for {} is"
# If the question were worded like a change, a model would rightly predict yet another new code.
_CHANGE, _AFTER_CHANGES = " The code for {} was changed to", " So the current code for {} is"
_LONGEST_BY_DEFAULT = 2048


class InText:
    """A recall task in English sentences.

    Every model gets the same keys and codes in the same order, with as much filler as its tokens leave room for.
    """

    examples, values = 100, len(CODES)
    other_pairs: tuple[int, ...] = ()
    other_lengths: tuple[int, ...] = ()
    identity: object = (KEYS, FILLER, _STATEMENT, _CHANGE, _AFTER_CHANGES)

    def __init__(self, task: str, subject: Subject) -> None:
        self.task, self.tokenizer = task, subject.tokenizer
        if self.tokenizer.loses(" ".join([*KEYS, "1234 5678 9012"])):
            raise NotApplicable(f"{task} does not apply: the tokenizer cannot spell English words and numbers")
        self.opening = np.array(opening_of(subject) or [self.tokenizer.end_of_text])
        self.writes = TaskConfig().writes if "writes" in READS[task] else 1
        top = min(subject.context, _LONGEST_BY_DEFAULT)
        self.pairs: tuple[int, ...] = (2, 4, 8, 16)
        self.lengths: tuple[int, ...] = (top // 4, top // 2, top)
        self.description = (
            "In sentences: each key is a word and each value four digits, all of which must be right. A sequence "
            "asks for one key, and is shorter than its length by less than a sentence."
        )
        self._filler_sizes = np.array([len(self._ids("." + text)) - len(self._ids(".")) for text in FILLER])

    def chance(self, pairs: int) -> float:
        return chance(self.task, pairs, self.writes, self.values)

    def quiz(self, cell: Cell, index: int) -> Quiz:
        if cell.pairs > len(KEYS):
            raise DoesNotFit(f"there are {len(KEYS)} words for keys")
        draws = RandomStream(f"text/{self.task}/{cell.pairs}/{index}")
        facts = draw_facts(draws, cell.pairs, self.writes, 1, len(KEYS), self.values)
        stating, asking = (_CHANGE, _AFTER_CHANGES) if self.writes > 1 else (_STATEMENT, _QUESTION)
        stated = [f"{stating.format(KEYS[k])} {CODES[v]}." for k, v in zip(facts.keys, facts.values, strict=True)]
        question, answer = asking.format(KEYS[facts.asked[0]]), f" {CODES[facts.answers[0, 0]]}"
        # Depths are fractions of the filler, so that an example keeps its depths at every length.
        depths = np.sort(draws.below(2**20, len(stated))) / 2**20 * ("noise" in READS[self.task])
        filler = draws.below(len(FILLER), cell.length)

        least = len(self._ids("".join([*stated, question, answer]).lstrip())) - 1
        if least > cell.length:
            raise DoesNotFit("their sentences take more tokens than that")
        count = int(np.searchsorted(self._filler_sizes[filler].cumsum(), cell.length - least, "right"))
        while True:  # The sizes are only estimates, since tokens may span sentences.
            sentences = np.array([FILLER[number] for number in filler[:count]], object)
            sentences = np.insert(sentences, (depths * (count + 1)).astype(int), stated)
            prompt = "".join([*sentences, question]).lstrip()
            if len(whole := self._ids(prompt + answer)) - 1 <= cell.length:
                break
            count -= 1

        # A token that spans the end of the prompt counts as part of the answer.
        read = self._ids(prompt)[: len(whole) - 1]
        start = int(np.append(read != whole[: len(read)], True).argmax())
        places, depth = np.arange(start, len(whole)) - 1, prompt.index(answer) / len(prompt.removesuffix(question))
        return Quiz(whole[:-1], places, np.zeros_like(places), whole[None, start:], np.array([depth]))

    def _ids(self, text: str) -> np.ndarray:
        return np.append(self.opening, self.tokenizer.encode([text])[0]).astype(np.int64)
