def test_ci_runs_a_case_of_every_slow_test(request):
    """It sees the tests that were collected beside it, so it needs a run of the whole suite."""
    assert not request.config.never_in_ci, "Mark a case of each as ci, or delete the test."
