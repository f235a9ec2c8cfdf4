"""Choosing the people among a COCO file's annotations, and placing them on the inputs."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from modelyard.anonymizer.config import AnonymizeJob, key_of, plain_label
from modelyard.anonymizer.destination import MediaFile
from modelyard.anonymizer.given import shapes
from modelyard.anonymizer.given.file import LABEL_STUDIO, Annotation, Entry, File, read
from modelyard.anonymizer.given.names import Names
from modelyard.console import log
from modelyard.data.media.regions import Detection, Turn
from modelyard.errors import InputError, SampleError, counted, listing

Size = tuple[int, int]


class GivenDetections:
    """The detections that a user brings."""

    def __init__(self, job: AnonymizeJob, path: Path, items: Sequence[MediaFile]) -> None:
        self._path, self._config = path, job.coco
        file = read(path, Path(job.coco.images) if job.coco.images else None)
        self._tool = file.tool
        self.names = Names(file, path, items, job.coco.match == "name")
        self._people: dict[str, list[tuple[str, Annotation]]] = {e.id: [] for e in file.images}
        if len(self._people) < len(file.images):
            raise InputError(f"{path}: two images have the same id. Number them apart.")
        hidden, left_out = self._select(job, file)
        chosen = [each for people in self._people.values() for _, each in people]
        turned = sum(bool(e.rotation or e.angle or any((e.bbox or [])[4:])) for e in chosen)
        self.corrected = bool(turned) or any(each.bbox_mode not in (None, 1) for each in chosen)
        """Whether release 0.2.0 would have put a cover in the wrong place."""
        self._warned_of_turn = False
        kinds = ", ".join(f"{name} ({number:,})" for name, number in hidden.most_common())
        log.info(
            f"Read {path} as COCO{f' from {self._tool}' if self._tool else ''}: "
            f"{counted(len(file.images), 'image')}; hiding {kinds or 'nothing'}"
            + (f"; {counted(turned, 'turned box', 'turned boxes')}." if turned else ".")
        )
        if left_out:
            counts = [f"{name}: {number:,}" for name, number in left_out.most_common()]
            log.warning(
                "these annotations are not redacted (--also NAME hides a category, and "
                f"coco.bodies or coco.faces counts it as people):{listing(counts)}"
            )
        self._question_boxes(file.images)

    def _select(self, job: AnonymizeJob, file: File) -> tuple[Counter[str], Counter[str]]:
        """Files the people by image. Returns the counts of what is hidden and what is not."""
        names = {category.id: plain_label(category.name) for category in file.categories}
        if any(names[each.id] != plain_label(each.name) for each in file.categories):
            raise InputError(f"{self._path}: two categories have the same id. Number them apart.")
        subjects = self._subjects(job, file, names)
        # The default threshold suits the default detector, not someone else's scores.
        searches = job.searches.items()
        thresholds = {
            name: s.threshold for name, s in searches if "threshold" in s.model_fields_set
        }
        hidden, left_out = Counter[str](), Counter[str]()
        for index, each in enumerate(file.annotations):
            where = f"{self._path}: annotations.{index}"
            if each.image_id not in self._people or each.category_id not in names:
                raise InputError(f"{where}: its image_id or category_id is not listed.")
            if (subject := subjects.get(names[each.category_id])) is None:
                left_out[names[each.category_id]] += 1
            elif not each.bbox and not each.segmentation:
                raise InputError(f"{where}: needs a bbox or a segmentation.")
            elif subject in thresholds and each.score < thresholds[subject]:
                left_out[f"{subject} below the threshold"] += 1
            else:
                self._people[each.image_id].append((subject, each))
                hidden[names[each.category_id]] += 1
        return hidden, left_out

    def _subjects(self, job: AnonymizeJob, file: File, names: dict[str, str]) -> dict[str, str]:
        """The subject of each category that is hidden, by its name."""
        known = set(names.values())
        used = {names.get(each.category_id) for each in file.annotations}
        subjects: dict[str, str] = {}
        for subject in {"bodies", "faces"} - job.searches.keys():
            if getattr(job.coco, subject):
                raise InputError(f"coco.{subject} is set, but --target is {job.target}.")
        for subject, search in job.searches.items():
            if search.shape == "outline":
                raise InputError(
                    f"{key_of(subject)}.shape: outlines are drawn only for what a detector finds. "
                    f"Those in {self._path} are used as they are."
                )
            is_people = subject not in job.subjects
            added = set(map(plain_label, getattr(job.coco, subject) if is_people else ()))
            if unknown := sorted(added - known):
                raise InputError(
                    f"coco.{subject}: {self._path} has no category {unknown[0]!r}. It has:"
                    + listing(sorted(known))
                )
            own = known & (search.labels_of(subject, known) | added)
            # Roboflow puts a category without annotations above the real ones.
            below = {
                names[c.id] for c in file.categories if plain_label(str(c.supercategory)) in own
            }
            if not own and subject == "faces" and not job.asks_for_faces:
                continue
            if not own or (below & used and not own & used and not added):
                key = f"coco.{subject}" if is_people else f"subjects.{subject}.labels"
                raise InputError(
                    f"{self._path} has no category for {subject}{' in use' if own else ''}. Set "
                    f"{key} to those to hide, or choose another --target. It has:"
                    + listing(sorted(known))
                )
            subjects |= dict.fromkeys(own, subject)
        return subjects

    def _question_boxes(self, images: Sequence[Entry]) -> None:
        """Warn if the boxes, taken together, look like another form than COCO's."""
        boxes = [
            (*each.bbox[:4], image.width, image.height)
            for image in images
            for _, each in self._people[image.id]
            if each.bbox and each.bbox_mode is None and image.width and image.height
        ]
        if not boxes or self._tool or self._config.units not in ("auto", "pixels"):
            return
        # Boxes given by their centre or by two corners often reach beyond the image as COCO's.
        beyond = sum(x + a > 1.05 * w or y + b > 1.05 * h for x, y, a, b, w, h in boxes)
        corners = all(x < a <= w + 1 and y < b <= h + 1 for x, y, a, b, w, h in boxes)
        centres = all(
            -1 <= x - a / 2 <= w + 1 - a and -1 <= y - b / 2 <= h + 1 - b
            for x, y, a, b, w, h in boxes
        )
        if beyond and (corners or centres) and self._config.bbox == "auto":
            log.warning(
                f"{self._path}: boxes reach beyond their images as COCO's x, y, width and height, "
                f"but all fit as {'xyxy' if corners else 'cxcywh'}. Set coco.bbox to their form."
            )
        small = all(1 < max(x + a, y + b) <= 101 < max(w, h) / 3 for x, y, a, b, w, h in boxes)
        if small and self._config.units == "auto":
            log.warning(
                f"{self._path}: every box lies within 100 pixels of the top left corner. Set "
                "coco.units to percent or pixels."
            )

    def detections(self, entries: Sequence[Entry], size: Size, turn: Turn) -> list[Detection]:
        """The people in an image or frame that has this size when upright."""
        try:
            return [each for entry in entries for each in self._placed(entry, size, turn)]
        except ValueError as error:
            raise SampleError(f"{self._path}: {entries[0].file_name}: {error}") from error

    def _placed(self, entry: Entry, upright: Size, turn: Turn) -> list[Detection]:
        config, stored = self._config, turn.size(*upright)
        as_stored = config.orientation == "stored"
        actual = stored if as_stored else upright
        listed = entry.width or actual[0], entry.height or actual[1]
        sideways = (listed[0] - listed[1]) * (actual[0] - actual[1]) < 0
        if turn.swap and sideways and not as_stored:
            if config.orientation == "auto" and self._tool != LABEL_STUDIO:
                raise ValueError(
                    f"listed as {listed[0]}x{listed[1]}, but the file is stored turned, and is "
                    f"{upright[0]}x{upright[1]} when upright. Set coco.orientation to stored or "
                    "upright, whichever the coordinates are of."
                )
            listed = listed[::-1]
        elif not (turn.swap and entry.width and stored != upright):
            self._question_turn(entry, turn)
        if listed != actual and not config.resized:
            state = "as stored" if as_stored else "when upright"
            raise ValueError(
                f"listed as {entry.width}x{entry.height}, but is {actual[0]}x{actual[1]} {state}. "
                "If the annotated copy was only resized, set coco.resized=true."
            )
        people = []
        for subject, each in self._people[entry.id]:
            width, height = listed
            if self._tool == LABEL_STUDIO and each.segmentation:
                # Its boxes are upright, but it scales polygons by the size that it lists.
                width, height = entry.width or width, entry.height or height
            person = shapes.detection(subject, each, config, width, height)
            person = person.moved(0, 0, actual[0] / width, actual[1] / height)
            people.append(turn.detection(person, *upright) if as_stored else person)
        return people

    def _question_turn(self, entry: Entry, turn: Turn) -> None:
        settled = self._tool or self._config.orientation != "auto"
        if turn != Turn() and self._people[entry.id] and not (settled or self._warned_of_turn):
            self._warned_of_turn = True
            log.warning(
                f"{entry.file_name} is stored turned, as others may be. Coordinates are read as "
                "those of the upright image; set coco.orientation to upright or stored."
            )
