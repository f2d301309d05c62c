"""Sentence templates of the generated problems. Step labels for training use only FAMILIAR."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TemplateSet:
    """Alternative templates, separated by `|`. `{n}` is a number from the problem, and `{a}` the final total."""

    people: str
    things: str
    openings: str
    events: dict[str, str]
    questions: str
    steps: dict[str, str]
    endings: str


FAMILIAR = TemplateSet(
    people="Mia she|Omar he|Lena she|Tom he|Priya she|Ben he|Sofia she|Ken he|Ada she|Luis he|Nora she|Sam he"
    "|Zoe she|Ivan he|Rosa she|Jack he",
    things="apples|marbles|stickers|pencils|coins|books|shells|cards|cookies|stamps|beads|balloons|oranges"
    "|buttons|crayons|eggs",
    openings="{name} has {n} {things}.|{name} starts the day with {n} {things}."
    "|There are {n} {things} in {name}'s bag.|{name} collects {things} and owns {n}."
    "|On Monday {name} counts {n} {things}.|{name} keeps {n} {things} in a box.",
    events={
        "+": "{He} buys {n} more.|A friend gives {him} {n} more.|{He} finds another {n}."
        "|At the fair {he} wins {n} {things}.|{His} aunt sends {him} {n} more.",
        "-": "{He} gives away {n}.|{He} loses {n} of them.|Then {he} sells {n}."
        "|{His} brother takes {n} {things}.|{He} leaves {n} at school.",
        "*": "After a trade {he} has {n} times as many.|{His} collection grows to {n} times its size."
        "|A lucky game multiplies {his} {things} by {n}.",
        "/": "{He} splits them into {n} equal piles and keeps one.|{He} shares them equally among {n} people, "
        "{him}self included.|{He} packs them evenly in {n} bags and keeps one bag.",
    },
    questions="How many {things} does {he} have now?|How many {things} does {name} end up with?"
    "|How many does {he} have at the end?|What is {his} final number of {things}?",
    steps={
        "+": "{He} gets more, so {he} has {sum} {things}.|Adding the new ones gives {sum}."
        "|Now {name} has {sum} {things}.|We add: {sum}.|With {n} more, {he} has {sum}.",
        "-": "That leaves {sum} {things}.|Taking those away gives {sum}.|{name} is left with {sum}."
        "|We subtract: {sum}.|With {n} gone, {he} has {sum}.",
        "*": "Multiplying gives {sum} {things}.|{He} then has {sum}.|We multiply: {sum}.|{n} times as many is {sum}.",
        "/": "Dividing gives {sum} {things}.|One share is {sum}.|We divide: {sum}.|{He} keeps {sum} {things}.",
    },
    endings="The answer is {a}.|So the answer is {a}.",
)

UNSEEN = TemplateSet(
    people="Farida she|Mateo he|Ingrid she|Kwame he|Yuki she|Dmitri he|Amara she|Pavel he",
    things="seedlings|tickets|candles|bricks|muffins|postcards|tiles|batteries|ribbons|jars",
    openings="{name} runs a stall and opens it with {n} {things}.|A shelf in {name}'s shed holds {n} {things}."
    "|While tidying up, {name} comes across {n} {things}.|{name} brings {n} {things} to the market.",
    events={
        "+": "A delivery adds {n} more.|{His} neighbour drops off another {n}.|By noon {he} has picked up {n} extra.",
        "-": "A customer walks off with {n}.|Sadly, {n} get ruined in the rain.|{He} donates {n} to a charity.",
        "*": "A big order leaves {him} with {n} times that stock.|Within a week the stock is {n} times as large.",
        "/": "{He} deals them evenly onto {n} trays and holds on to just one tray."
        "|{He} and {his} partners, {n} people in all, take equal shares.",
    },
    questions="How large is {his} stock of {things} afterwards?|Work out how many {things} {name} is left holding."
    "|When all this is over, how many {things} belong to {name}?",
    steps={
        "+": "The stock rises to {sum}.|Counting the extra {things}, the total comes to {sum}."
        "|Together that makes {sum} {things}.",
        "-": "The stock drops to {sum}.|Once those are removed, {sum} {things} remain.|What remains is {sum}.",
        "*": "Scaling up, the stock becomes {sum}.|The product is {sum} {things}.",
        "/": "Each equal part holds {sum} {things}.|An even split comes to {sum}.",
    },
    endings="Therefore the answer is {a}.|The result is {a}.",
)

# For the `planted` source. An opening repeats its unit, because the unit is the retriever's only signal.
UNIT_OPENINGS = (
    "{name} has {n} {unit}s of {things} and empties each {unit}."
    "|{name} gets {n} {unit}s of {things}, and every {unit} is full."
    "|{name} opens {n} {unit}s of {things}, one {unit} at a time."
)
UNIT_QUESTIONS = "How many are in {n} {unit}s?|What do {n} {unit}s hold?|Count what {n} {unit}s contain."
UNIT_STEPS = "One {unit} holds {n}, so the {unit}s hold {sum}.|Each {unit} holds {n}, and all the {unit}s {sum}."
