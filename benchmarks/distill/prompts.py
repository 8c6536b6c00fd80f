"""Seeded training prompts, made from templates and from the model's own text. None comes from a benchmark."""

import random
from typing import Any, NamedTuple

# The shares of the kinds of prompts. The rest are tasks from templates.
DOCUMENT_FRACTION = 0.15  # the first words of a document, without a chat template
DOCUMENT_TASK_FRACTION = 0.12  # a task on a generated document
QUESTION_FRACTION = 0.35  # the first words of a user's message; the model completes it, and then replies
RANDOM_TOPIC_FRACTION = 0.6  # of topics are words of the tokenizer's vocabulary
MIN_TOPIC_WORD_LEN = 5

_TOPICS = """
    volcanoes; the Roman Empire; sleep; electric cars; the stock market; jazz; vaccines; coral reefs; the Olympic Games;
    machine learning; the French Revolution; baking bread; black holes; football; remote work; elections; the human
    heart; Shakespeare; air travel; inflation; earthquakes; video games; the Second World War; DNA; social media; wind
    power; the Supreme Court; ancient Egypt; chess; hospitals; television series; rainforests; taxes; photography; the
    Moon landing; immigration; basketball; cryptography; farming; Buddhism; pop music; railways; the police; school
    exams; wildfires; museums; the European Union; smartphones; dogs; wedding traditions; the Nile; Hollywood films;
    mental health; housing prices; the British monarchy; chemistry; the American Civil War; small businesses; databases;
    the weather; tennis; cancer research; bridges; India; Japan; Germany; California; Australia; Africa; poetry;
    philosophy; the army; trade agreements; children's books; exercise; the United Nations; electricity; evolution
"""
_NAMES = "Anna Ben Carla David Elena Frank Grace Henry Irene James Karen Luis Maria Noah Olivia Peter Sam Tom"
_ITEMS = "apples books tickets pencils cookies eggs stamps shirts chairs bottles marbles flowers cups toys boxes"
_PROGRAMS = """
    reverses a string; merges two sorted lists; counts the lines of a file; checks whether a number is prime; removes
    duplicates from a list; walks a binary tree; parses a date; computes a moving average; sorts records by name; finds
    the largest element of an array; multiplies two matrices; validates an email address
"""
_GERMAN_SUBJECTS = "Die Regierung;Der Lehrer;Meine Schwester;Das Unternehmen;Ein Sprecher der Stadt;Die Polizei"
_GERMAN_PREDICATES = """
    hat am Montag einen neuen Plan vorgestellt; will die Preise nicht erhöhen; sucht seit Jahren nach einer Lösung;
    konnte die Frage nicht beantworten; wird das alte Haus verkaufen; warnte vor starkem Regen im Süden
"""
_GERMAN_CLAUSES = "weil das Geld fehlt;obwohl viele Menschen dagegen sind;wie die Zeitung berichtet;sagte er gestern"

_TASKS = (
    "Explain {topic} to a beginner.",
    "What is the connection between {topic} and {other_topic}?",
    "Who is the most important person in the history of {topic}?",
    "when did {topic} first become widely known",
    "where can one learn the most about {topic}",
    "How many people are affected by {topic}, and why?",
    "Write a news report about {topic} that quotes {name}.",
    "Write a news report about an incident that involves {topic}.",
    "Write an encyclopedia article about {topic}.",
    "Write a short story about {name} and {topic}.",
    "Write an email to {name} about {topic}.",
    "List {small} facts about {topic}.",
    "Compare {topic} with {other_topic}. Give advantages and disadvantages.",
    "Act as an expert on {topic}. What advice do you have for me?",
    "{name} has {large} {item} and gives {small} to each of {count} friends. How many {item} are left?",
    "A shop sells {item} for ${small} each. {name} buys {count} and pays with ${large}. How much is the change?",
    "{name} makes {count} {item} per hour for {small} hours a day. How many is that in total in a week?",
    "{name} has twice as many {item} as {other_name}, who has {large}. They sell {count}0%. How many remain?",
    "Solve {small}x + {count} = {large} step by step.",
    "Write a {language} function that {program}.",
    "What does this mean in English? {german}",
)
_DOCUMENT_TASKS = (
    "Give a summary of this text.\n\n{document}",
    "{document}\n\nSummarize the above.",
    "{document}\n\nAccording to the passage, what is the main point?",
    "{document}\nwho is this about and what happened",
    "Rewrite this in other words: {document}",
    "Extract the key facts from the following text as a list.\n{document}",
)
_DOCUMENT_STARTS = (
    "{Topic}",
    "{Topic} is",
    "The history of {topic}",
    "News: {Topic}",
    "{Topic} and {other_topic}\n\nOfficials said on",
    "{name} {Topic} (born",
    "{Topic} is a {year}",
    "In {year}, the {topic}",
)
_QUESTION_STARTS = """
    What; Who; When; Where; Why; How; Which; Write; Describe; Imagine; Can you; I; A; If; Given; Please; You are;
    Discuss; Create; Write a {language} program; Implement; {name} buys {count}; {name} has {large}; {name} earns;
    {name} spends {small} hours; There are {large}; A school has {large}; A store sells {item}; It takes {name} {count};
    Solve this problem: {name}
"""
_SYSTEM_MESSAGES = ("You are a helpful assistant.", "You are a helpful AI.")  # shorter than a template's default


class Prompt(NamedTuple):
    token_ids: list[int]
    is_document: bool = False  # whether its completion is to be passed to `PromptGenerator.add_document`
    num_turns: int = 1  # the turns that the model is to end


class PromptGenerator:
    def __init__(self, tokenizer: Any, rng: random.Random) -> None:
        self._tokenizer = tokenizer
        self._rng = rng
        self._documents: list[str] = []
        texts = (tokenizer.decode([token_id]) for token_id in range(len(tokenizer)))
        self._words = [text[1:] for text in texts if text[0] == " " and len(text) > MIN_TOPIC_WORD_LEN]

    def add_document(self, token_ids: list[int]) -> None:
        self._documents.append(self._tokenizer.decode(token_ids, skip_special_tokens=True))

    def make_prompt(self) -> Prompt:
        rng = self._rng
        fractions = [DOCUMENT_FRACTION, DOCUMENT_TASK_FRACTION, QUESTION_FRACTION]
        (kind,) = rng.choices(["document", "document task", "question", "task"], [*fractions, 1 - sum(fractions)])
        if kind == "document":
            return Prompt(self._tokenizer.encode(self._fill_template(rng.choice(_DOCUMENT_STARTS))), is_document=True)
        if kind == "question":
            start = self._fill_template(_choose(rng, _QUESTION_STARTS))
            return Prompt(self._encode_message(start, continue_final_message=True), num_turns=2)
        if kind == "document task" and self._documents:
            message = rng.choice(_DOCUMENT_TASKS).format(document=self._documents.pop())
        else:
            message = self._fill_template(rng.choice(_TASKS))
        return Prompt(self._encode_message(message, add_generation_prompt=True))

    def _encode_message(self, message: str, **options: bool) -> list[int]:
        system_message = {"role": "system", "content": self._rng.choice(_SYSTEM_MESSAGES)}
        messages = [system_message, {"role": "user", "content": message}]
        return self._tokenizer.apply_chat_template(messages, **options)["input_ids"]

    def _choose_topic(self) -> str:
        rng = self._rng
        return rng.choice(self._words) if rng.random() < RANDOM_TOPIC_FRACTION else _choose(rng, _TOPICS)

    def _fill_template(self, template: str) -> str:
        rng = self._rng
        subject = _choose(rng, _GERMAN_SUBJECTS)
        return template.format(
            topic=self._choose_topic(),
            Topic=self._choose_topic().title(),
            other_topic=self._choose_topic(),
            name=rng.choice(_NAMES.split()),
            other_name=rng.choice(_NAMES.split()),
            item=rng.choice(_ITEMS.split()),
            small=rng.randint(2, 12),
            count=rng.randint(2, 9),
            large=rng.randint(20, 300),
            year=rng.randint(1900, 2020),
            language=rng.choice(["Python", "JavaScript", "C++"]),
            program=_choose(rng, _PROGRAMS),
            german=f"{subject} {_choose(rng, _GERMAN_PREDICATES)}, {_choose(rng, _GERMAN_CLAUSES)}.",
        )


def _choose(rng: random.Random, semicolon_separated: str) -> str:
    return " ".join(rng.choice(semicolon_separated.split(";")).split())
