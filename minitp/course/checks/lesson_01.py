from ..grader.exercise import Check, Exercise, Mistake, alone
from ..grader.trial import Trial


def _memory(t: Trial) -> None:
    for tp, weight, state in ((8, 2, 4), (3, 4, 4), (2, 2, 1)):
        split, whole = tp * t.random.randint(1000, 9000), t.random.randint(100, 900)
        held, each = split // tp + whole, 2 * weight + 2 * state
        known = {
            "which is the weights and gradients alone. What does the optimiser keep?": held * 2 * weight,
            "which counts one of Adam's running averages. How many are there?": held * (each - state),
            "which leaves out something as large as the weights. What does backward make?": held * (each - weight),
            "as if all parameters were split. Who holds the `whole` ones?": (split + whole) / tp * each,
            "which is the whole model, and not one rank's part.": (split + whole) * each,
            "which leaves out the `whole` parameters.": split // tp * each,
        }
        arguments = split, whole, tp, weight, state
        t.number(f"bytes_per_rank{arguments}", t.call("bytes_per_rank", *arguments), held * each, known)


def _linear(t: Trial) -> None:
    x, weight, bias = t.values(2, 5, 6), t.values(4 * t.size, 6), t.values(4 * t.size)
    ours = weight.chunk(t.size)[t.rank], bias.chunk(t.size)[t.rank]
    weight_shard, bias_shard = t.pair("cut", weight, bias, t.rank, t.size)
    if weight_shard.shape == (len(weight), 6 // t.size):
        raise Mistake("`cut` splits the weight by its inputs. Which of an nn.Linear's dimensions is the outputs?")
    if bias_shard.shape == bias.shape:
        raise Mistake("`cut` gives every rank the whole bias. To which outputs does a rank add it?")
    for name, shard, expected in zip(("weight", "bias"), (weight_shard, bias_shard), ours, strict=True):
        t.same(f"{name} shard", shard, expected)
        if shard.untyped_storage().nbytes() > shard.nbytes:
            raise Mistake(
                f"The {name} shard has {shard.nbytes} bytes, but keeps {shard.untyped_storage().nbytes()} alive. "
                "Is it a tensor of its own, or a view of the whole?"
            )

    with t.group.count() as traffic:
        y = t.call("forward", t.group, x, *ours)
    t.same("output", y, x @ weight.T + bias, {"lacks the bias.": x @ weight.T})
    t.limit("forward", traffic, (t.size - 1) * y.nbytes // t.size, {"all_gather": 1})


EXERCISES = (
    Exercise(
        "01a_memory_per_rank.py",
        1,
        (alone(_memory),),
        ("First count the parameters that one rank holds.", "Training keeps four numbers for each of them."),
    ),
    Exercise(
        "01b_split_a_linear.py",
        2,
        (Check(_linear),),
        (
            "A row of an nn.Linear's weight, and one element of its bias, make one output.",
            "Slices and chunks share the original's memory, and so does .contiguous() where it has nothing to do.",
            "The outputs are the last dimension of the result, so that is the one to gather along.",
        ),
    ),
)
