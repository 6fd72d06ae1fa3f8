from safelaunch.core.checking import Schedule


def checked_batches(forms):
    schedule, checked = Schedule(), []
    for count, form in enumerate(forms, 1):
        if schedule.is_due(form):
            schedule.note_checked(form)
            checked.append(count)
        else:
            schedule.note_unchecked(count)
    return checked


def test_the_gaps_between_the_checks_double():
    assert checked_batches("a" * 40) == [1, 2, 4, 8, 16, 32]


def test_a_new_form_is_checked_at_once():
    assert checked_batches("a" * 10 + "b" * 2)[-1] == 11
