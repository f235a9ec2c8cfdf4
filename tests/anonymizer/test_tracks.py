from itertools import count, islice

from hypothesis import given
from hypothesis import strategies as st

from modelyard.anonymizer.video.tracks import follow
from modelyard.data.media.regions import Detection, intersection


def walker(frame, start=0, speed=4, top=0, side=20):
    left = start + speed * frame
    return Detection("bodies", (left, top, left + side, top + 2 * side))


def covers(people, person):
    """Whether one of them holds the person, to rounding."""
    inner = (person.box[0] + 0.01, person.box[1], person.box[2] - 0.01, person.box[3])
    return any(intersection(each.box, inner) == inner for each in people)


def test_a_walker_is_covered_in_gaps_and_before_and_after():
    seen = {*range(20, 30), *range(45, 55)}
    frames = list(follow(((i / 10, [walker(i)] * (i in seen)) for i in range(80)), 1))
    assert [i for i, people in enumerate(frames) if people] == list(range(10, 65))
    assert all(covers(frames[i], walker(i)) for i in range(10, 65))
    assert {person.identity for people in frames for person in people} == {1}
    assert {i for i, people in enumerate(frames) if people and not people[0].bridged} == seen


@given(st.sets(st.integers(0, 59)), st.sampled_from([0, 0.3, 1]))
def test_frames_near_a_sighting_are_covered_and_no_others(seen, bridge):
    frames = list(follow(((i / 10, [walker(0)] * (i in seen)) for i in range(60)), bridge))
    near = [any(abs(i - j) <= round(10 * bridge) for j in seen) for i in range(60)]
    assert [covers(people, walker(0)) for people in frames] == near


def test_a_doubtful_box_around_a_leg_does_not_uncover_the_rest():
    def seen(i):
        left = 4 * i
        return walker(i) if i < 10 else Detection("bodies", (left, 20, left + 20, 40), 0.35)

    frames = list(follow(((i / 10, [seen(i)] * (i < 12)) for i in range(18)), 1))
    assert all(covers(people, walker(i)) for i, people in enumerate(frames))
    assert {person.identity for people in frames for person in people} == {1}


def test_people_who_cross_keep_their_identities():
    def both(i):
        hidden = 22 <= i <= 28
        return [walker(i)] + [walker(i, 200, -4, top=2)] * (not hidden)

    frames = follow(((i / 10, both(i)[:: (-1) ** i]) for i in range(50)), 1)
    assert {(p.identity, p.box[1]) for people in frames for p in people} == {(1, 0), (2, 2)}


def test_a_face_that_moves_by_more_than_its_size_is_one_track():
    frames = follow(((i / 10, [walker(i, speed=12, side=10)]) for i in range(20)), 0.2)
    assert {person.identity for people in frames for person in people} == {1}


def test_the_look_ahead_is_bounded():
    read = count()
    frames = follow(((i / 10, [walker(i)]) for i in read), 1)
    assert len(list(islice(frames, 500))) == 500
    assert next(read) <= 500 + 27
