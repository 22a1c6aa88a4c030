"""Ablations of sac-dist: each component has its intended effect, and its task fails without it."""

import pytest

import sac_dist_demonstrations as demonstrations

SEED = 0


@pytest.mark.slow
def test_recurrent_policy_recalls_cue():
    accuracy = demonstrations.measure_memory(SEED)
    assert accuracy["on"] > 0.9 and accuracy["off"] < 0.6


def test_n_step_targets_propagate_reward_faster():
    value = demonstrations.measure_n_step(SEED)
    assert value["on"] > value["off"] + 0.2
    assert value["lambda 0"] == pytest.approx(value["off"], abs=1e-3)


def test_vtrace_is_unbiased_without_caps():
    bias = demonstrations.measure_vtrace(SEED)
    assert bias["on"] < 1e-5 and bias["off"] > 0.3


def test_ensemble_minimum_decreases_with_subset_size():
    minimum = demonstrations.measure_ensemble(SEED)
    assert minimum["subset 1"] > minimum["subset 2"] > minimum["subset 10"]


@pytest.mark.slow
def test_learned_temperatures_reach_target_entropies():
    distance = demonstrations.measure_temperature(SEED)
    assert distance["continuous on"] < 0.3 and distance["continuous off"] > 1
    assert distance["discrete on"] < 0.05 and distance["discrete off"] > 0.5


def test_critic_clip_stops_gradient():
    gradient = demonstrations.measure_clipping(SEED)
    assert gradient["past on"] == 0 < gradient["past off"]
    assert gradient["within on"] == pytest.approx(gradient["within off"])


@pytest.mark.slow
def test_hybrid_actions_are_learned():
    returns = demonstrations.measure_hybrid(SEED)
    assert returns["joint"] > 0.9 and returns["separate, one setting"] > 0.9


def test_q_learning_matches_value_iteration():
    error = demonstrations.measure_q_learning(SEED)
    assert error["on"] < 0.05 and error["off"] > 0.3


def test_prediction_trains_decoders_and_kl_term_increases_std():
    results = demonstrations.measure_prediction(SEED)
    assert results["reward after"] < results["reward before"] / 10
    assert results["observation after"] < results["observation before"] / 10
    assert 1 > results["std with KL"] > results["std without"] + 0.02 > 0.12


def test_extra_data_improves_model_without_affecting_actions():
    results = demonstrations.measure_extra_data(SEED)
    assert results["on"] < results["off"] - 0.3 and results["effect on actions"] == 0


@pytest.mark.slow
def test_curiosity_increases_coverage_and_bonus_decays():
    results = demonstrations.measure_curiosity(SEED)
    assert results["on"] > results["off"] and results["last bonus"] < results["first bonus"] / 10


def test_rnd_selects_novel_actions():
    positive = demonstrations.measure_rnd(SEED)
    assert positive["on"] > 0.9 and positive["one candidate"] == positive["off"] < 0.7


def test_normalization_handles_offset_observations():
    error = demonstrations.measure_normalization(SEED)
    assert error["on"] < 0.05 and error["off"] > 0.3


def test_actor_noise_differs_per_actor():
    assert list(demonstrations.measure_actor_noise(SEED).values()) == pytest.approx([0, 0.25, 0.4], abs=0.04)


@pytest.mark.slow
def test_evolver_replaces_weights_then_retires_stalled_learner():
    results = demonstrations.measure_evolver(SEED)
    assert results["on"] > results["off"] and 3 <= results["retired in generation"] < 30
