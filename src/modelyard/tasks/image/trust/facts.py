"""What a model card says of the audit, calibration, unknown images and stored features."""

from modelyard.errors import counted
from modelyard.tasks.image.trust.audit import ISSUES
from modelyard.vision.spec import ImageCard
from modelyard.vision.unknown import threshold


def facts_of(card: ImageCard) -> dict[str, str]:
    def titled(title: str, head: str) -> str:
        return f"{title} of {head}" if card["task"] == "multitask" else title

    facts = {}
    for head, counts in card.get("audit", {}).items():
        found = (counted(counts[issue], noun) for issue, noun in ISSUES.items())
        facts[titled("Audit of the data", head)] = ", ".join(found)
    for head, temperature in card.get("temperatures", {}).items():
        facts[titled("Calibration", head)] = (
            f"A temperature of {temperature:.3g}, fitted on validation data, is in the weights."
        )
    for head, spec in card.get("unknown", {}).items():
        facts[titled("Unknown images", head)] = (
            f"Those at a distance above {threshold(spec):g} from the training data, as about "
            f"{100 * spec['rate']:g}% of ordinary ones are."
        )
    holders = {
        "A kernel head": sum(each["centres"] for each in card.get("rich_heads", {}).values()),
        "The test for unknown images": sum(
            each["references"] for each in card.get("unknown", {}).values()
        ),
    }
    if held := [
        f"{holder} stores the features of {count:,} training images."
        for holder, count in holders.items()
        if count
    ]:
        facts["Training data held"] = f"{' '.join(held)} Something of them can be recovered."
    return facts
