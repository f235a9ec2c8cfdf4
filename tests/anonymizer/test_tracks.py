from dataclasses import replace
from itertools import count, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from modelyard.anonymizer.detect.finder import Findings
from modelyard.anonymizer.video.search import Search, shots
from modelyard.anonymizer.video_config import VideoConfig
from modelyard.data.media.regions import Detection, intersection, outward, slices

RED, BLUE = (220, 30, 30), (30, 30, 220)
SIZE = 0, 0, 256, 80


def scenery(seed):
    noise = np.random.default_rng(seed).integers(0, 256, (20, 128, 3))
    return ndimage.zoom(noise, (4, 4, 1), order=1).astype(np.uint8)


GROUND, OTHER_PLACE = scenery(0), scenery(1)


def walker(frame, start=5, speed=3, top=10, side=20):
    left = start + speed * frame
    return Detection("bodies", (left, top, left + side, top + 2 * side))


def follow(people, frames, found=None, ground=lambda i: GROUND, rate=10, asked=None, **config):
    """Each frame's covers. `people` gives a frame's people with their colours, the nearest last."""

    def draw(i):
        pixels = ground(i)[:, :256].copy()
        for person, colour in people(i):
            pixels[slices(outward(intersection(person.box, SIZE)))] = colour
        return pixels

    def search(shot):
        if asked is not None:
            asked.append(shot.number)
        return Findings((found or (lambda i: [p for p, _ in people(i)]))(shot.number), [])

    video = shots((i, i / rate, lambda i=i: draw(i)) for i in frames)
    return (each.found for _, each in Search(VideoConfig(**config), search, None)(video))


def alone(person):
    return lambda i: [(person(i), RED)] if person(i) else []


def covers(people, person):
    """Whether one of them holds the person, to rounding."""
    inner = (person.box[0] + 0.01, person.box[1], person.box[2] - 0.01, person.box[3])
    return any(intersection(each.box, inner) == inner for each in people)


def identities(frames):
    return {person.identity for people in frames for person in people}


def test_a_walker_is_covered_in_gaps_and_before_and_after():
    seen = {*range(20, 30), *range(45, 55)}
    frames = list(follow(alone(walker), range(70), lambda i: [walker(i)] * (i in seen), every=1))
    assert [i for i, people in enumerate(frames) if people] == list(range(10, 65))
    assert all(covers(frames[i], walker(i)) for i in range(10, 65))
    assert identities(frames) == {1}
    assert {i for i, people in enumerate(frames) if people and not people[0].bridged} == seen


@settings(max_examples=15, deadline=None)
@given(st.sets(st.integers(0, 39)), st.sampled_from([0, 0.3, 1]))
def test_frames_near_a_sighting_are_covered_and_no_others(seen, bridge):
    people = alone(lambda i: i in seen and walker(0))
    frames = follow(people, range(40), every=1, bridge=bridge, hold=0)
    near = [any(abs(i - j) <= round(10 * bridge) for j in seen) for i in range(40)]
    assert [covers(people, walker(0)) for people in frames] == near


@pytest.mark.parametrize("score", [1, 0.5])
@pytest.mark.parametrize(("hold", "covered"), [(5, True), (3, False)])
def test_someone_who_waits_behind_a_sign_stays_covered(hold, covered, score):
    person = replace(walker(20), score=score)
    found = lambda i: [person] * (not 10 < i < 50)  # noqa: E731
    frames = list(follow(alone(lambda i: person), range(60), found, hold=hold))
    assert all(covers(each, person) for each in frames) == covered
    assert (identities(frames) == {1}) == covered


def test_a_child_beside_an_adult_has_a_track_of_their_own():
    people = [(walker(0, 100, side=30), RED), (walker(0, 124, top=40, side=14), BLUE)]
    assert identities(follow(lambda i: people, range(5), every=1)) == {1, 2}


def test_a_newcomer_is_covered_beforehand_though_a_neighbour_is_missed_just_then():
    old, new = walker(0, 100), walker(0, 130)
    found = lambda i: [old] * (i != 20) + [new] * (i >= 20)  # noqa: E731
    frames = list(follow(lambda i: [(old, RED), (new, BLUE)], range(30), found, every=1))
    assert all(covers(people, new) and covers(people, old) for people in frames[10:])


def test_someone_who_crosses_a_dark_picture_between_two_searches_is_covered():
    people = lambda i: [(walker(i, speed=15), (32, 32, 32))] * (3 <= i <= 12)  # noqa: E731
    frames = list(follow(people, range(16), ground=lambda i: np.full_like(GROUND, 20), rate=30))
    assert all(covers(frames[i], walker(i, speed=15)) for i in range(3, 13))


def test_a_doubtful_box_around_a_leg_does_not_uncover_the_rest():
    def found(i):
        left = walker(i).box[0]
        leg = Detection("bodies", (left, 30, left + 20, 50), 0.35)
        return [walker(i) if i < 10 else leg] * (i < 12)

    frames = list(follow(alone(walker), range(18), found, every=1))
    assert all(covers(people, walker(i)) for i, people in enumerate(frames))
    assert identities(frames) == {1}


def test_a_second_box_around_someone_is_no_second_person():
    def found(i):
        return [walker(i), Detection("bodies", walker(i, start=11).box, 0.9)][: 1 + (i > 3)]

    assert identities(follow(alone(walker), range(20), found, every=1)) == {1}


def meeting(turn, colour):
    """Two people who meet at frame 30, where one hides the other, and then walk on or turn back."""

    def people(i):
        i = 30 - abs(30 - i) if turn else i
        return [(walker(i, 185, -3, top=11), colour), (walker(i), RED)]

    return people, lambda i: [p for p, _ in people(i)[abs(30 - i) < 3 :]][:: (-1) ** i]


@pytest.mark.parametrize("every", [1, "auto"])
@pytest.mark.parametrize(("turn", "colour"), [(False, RED), (False, BLUE), (True, BLUE)])
def test_people_who_meet_keep_their_identities(turn, colour, every):
    people, found = meeting(turn, colour)
    frames = follow(people, range(60), found, every=every)
    pairs = {(p.identity, p.box[1]) for each in frames for p in each if not p.bridged}
    assert len(pairs) == len(dict(pairs)) == 2


def test_someone_else_in_the_same_place_is_another_track():
    frames = list(follow(lambda i: [(walker(i), RED if i < 10 else BLUE)], range(20), every=1))
    found = [p.identity for each in frames for p in each if not p.bridged]
    assert found == [1] * 10 + [2] * 10


def test_a_cut_is_searched_on_both_sides_and_ends_the_tracks():
    asked = []
    ground = lambda i: GROUND if i < 13 else OTHER_PLACE  # noqa: E731
    frames = list(follow(alone(walker), range(25), ground=ground, asked=asked))
    found = {i: p.identity for i, each in enumerate(frames) for p in each if not p.bridged}
    assert {12, 13} <= set(asked) and found == {i: 1 if i < 13 else 2 for i in asked}


def test_a_face_that_moves_by_more_than_its_size_is_one_track():
    def face(i):
        return Detection("faces", (5 + 12 * i, 10, 15 + 12 * i, 20))

    assert identities(follow(alone(face), range(20), every=1, bridge=0.2)) == {1}


@pytest.mark.parametrize("rate", [1, 10, 30, 120])
def test_a_steady_walker_is_searched_twice_a_second(rate):
    asked, person = [], lambda i: walker(10 * i / rate)
    frames = follow(alone(person), range(2 * rate + 1), rate=rate, asked=asked)
    assert all(covers(people, person(i)) for i, people in enumerate(frames))
    assert asked == list(range(0, 2 * rate + 1, min(max(rate // 2, 1), 30)))


def test_a_pan_is_no_reason_to_search_every_frame():
    asked, ground = [], lambda i: GROUND[:, 3 * i :]
    frames = follow(alone(walker), range(21), ground=ground, asked=asked)
    assert identities(frames) == {1} and len(asked) <= 21 / 3


@settings(max_examples=20, deadline=None)
@given(st.dictionaries(st.integers(0, 19), st.integers(0, 70), max_size=8), st.booleans())
def test_whoever_darts_about_between_two_searches_is_covered(places, pan):
    people = alone(lambda i: i in places and walker(places[i], side=12))
    frames = list(follow(people, range(20), ground=lambda i: GROUND[:, 2 * i * pan :], rate=30))
    for i, place in places.items():
        visible = np.zeros((80, 256), bool)
        visible[slices(walker(place, side=12).box)] = True
        for each in frames[i]:
            visible[slices(outward(intersection(each.box, SIZE)))] = False
        assert visible.sum() <= 3 * 24  # A change of three cells across may go unnoticed.


@pytest.mark.parametrize(("every", "searched"), [("auto", range(9)), (4, [0, 4, 8])])
def test_an_outline_is_used_in_its_own_frame_only(every, searched):
    def found(i):
        return [Detection("bodies", walker(i).box, mask=np.eye(8, dtype=bool))]

    frames = list(follow(alone(walker), range(9), found, every=every))
    assert [i for i, [person] in enumerate(frames) if person.mask is not None] == list(searched)
    assert all(covers(people, walker(i)) for i, people in enumerate(frames))


def test_the_look_ahead_is_bounded():
    read = count()
    assert len(list(islice(follow(alone(lambda i: walker(0)), read), 100))) == 100
    assert next(read) <= 100 + 65
