"""Known mistakes. Each is an edit of a solution, and the words that its feedback must have."""

from typing import NamedTuple

from minitp.course.checks import choose
from minitp.course.grader.material import solution


class Wrong(NamedTuple):
    exercise: str
    mistake: str
    edits: dict[str, str]
    feedback: str

    def source(self):
        text = solution(choose([self.exercise])[0].file)
        for old, new in self.edits.items():
            assert old in text, old
            text = new.join(text.rsplit(old, 1))  # the last, since the task text may quote it too
        return text


_ALL_REDUCE_BOTH_WAYS = """
class Both(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return group.all_reduce(x)

    @staticmethod
    def backward(ctx, grad):
        return ctx.group.all_reduce(grad), None


def block("""
_NO_EXTRA_SUMS = "gain, shift, bias = (SumGradients.apply(each, group) for each in (gain, shift, bias))"
_OWN_ROWS = "ours = pieces[(group.rank - 1 - step) % group.size] @ weight"
_FIRST_WAIT = "dev.main.wait(source, dev.main)"

# fmt: off
WRONG = [
    # Counting and timing
    Wrong("1a", "no optimiser state", {" + 2 * state_bytes": ""}, "What does the optimiser keep"),
    Wrong("1a", "a lost factor of two", {"2 * state_bytes": "state_bytes"}, "one of Adam's running averages"),
    Wrong("1a", "no gradients", {"2 * weight_bytes": "weight_bytes"}, "What does backward make"),
    Wrong("1a", "all is split", {"split // tp + whole": "(split + whole) / tp"}, "as if all parameters were split"),
    Wrong("2a", "no warm-up", {"call()  # the warm-up": ""}, "The very first call is among those timed"),
    Wrong("2a", "no sync at the end", {"gpu.synchronize()  # or only": "#"}, "stopped while the GPU is still working"),
    Wrong("2a", "no sync at the start", {"gpu.synchronize()  # or the": "#"}, "started while the GPU is still busy"),
    Wrong("2a", "one rank's time", {"return group.all_reduce(": "return mine  #"}, "this rank's own time"),
    # Ring collectives
    Wrong("2b", "arrival order", {"received[source]": "received[step]", "received[group.rank]": "received[0]"},
          "order in which they arrived"),
    Wrong("2b", "sent the wrong way", {"pieces[to]": "pieces[source]"}, "On 3 ranks: .* meant for other ranks"),
    Wrong("2b", "gathers everything",
          {"return received": "return group.all_gather(pieces[None])[:, group.rank]"}, r"bytes \(.*all_gather"),
    Wrong("2b", "everyone sends first",
          {"group.shift(pieces[to], by=step)()": "torch.distributed.send(pieces[to], to)"}, "torch.distributed direc"),
    Wrong("2c", "the lesson's slots", {"pieces[(group.rank + step) % group.size] =":
                                       "pieces[(group.rank - step) % group.size] ="}, "where the lesson's ring"),
    Wrong("2c", "the lesson's direction", {"(total, by=-1)": "(total)"}, "shift with by=1"),
    Wrong("2c", "owner off by one", {"rank + 1) %": "rank) %", "rank + 1 + step": "rank + step"},
          "finished sum of piece 1, not of its own"),
    Wrong("2c", "mean for sum", {"return total": "return total / group.size"}, "2 times too small"),
    Wrong("2c", "input overwritten", {"return total": "return pieces[group.rank].copy_(total)"}, "overwrites an arg"),
    # Naive TP
    Wrong("1b", "wrong weight axis", {"weight.chunk(tp)": "weight.chunk(tp, 1)"}, "by its inputs"),
    Wrong("1b", "whole bias", {"bias.chunk(tp)[rank]": "bias"}, "the whole bias"),
    Wrong("1b", "a view", {"[rank].clone(), bias": "[rank].contiguous(), bias"}, "or a view of the whole"),
    Wrong("3a", "backward takes slice 0", {"grad.split(ctx.widths, dim=-1)[ctx.rank]":
                                           "grad[..., : ctx.widths[ctx.rank]]"}, "rank 0's columns of the upstream"),
    Wrong("3a", "even offsets", {"grad.split(ctx.widths, dim=-1)[ctx.rank]":
                                 "grad.narrow(-1, ctx.rank * ctx.widths[ctx.rank], ctx.widths[ctx.rank])"},
          "starts at the wrong column"),
    Wrong("3a", "padding cut only at the end",
          {"return torch.cat(": "return torch.cat(padded, -1)[..., : sum(widths)] #"},
          "still has padding"),
    Wrong("3b", "no all-reduce", {"group.all_reduce(ours @ weight.T)": "ours @ weight.T"},
          "gradient of `x` is only this rank's part"),
    Wrong("3b", "weight gradient reduced", {"x.T @ ours": "group.all_reduce(x.T @ ours)"}, "different columns"),
    Wrong("3b", "always reduces", {" if ctx.needs_input_grad[0] else None": ""}, "needs no gradient"),
    # Column and row
    Wrong("4a", "cut as one block", {"torch.cat(halves, dim=1)": "gate_up.tensor_split(tp, 1)[rank]"}, "as one block"),
    Wrong("4a", "gate and up swapped", {"torch.cat(halves,": "torch.cat(halves[::-1],"}, "gate and up swapped"),
    Wrong("4b", "bias on every rank", {"partial, group) + bias": "partial + bias, group)"},
          "rank 0's output is too large by exactly the bias: where is it added"),
    Wrong("4b", "residual on every rank",
          {"x + SumPartials.apply(": "SumPartials.apply(x + "}, "is the residual added"),
    Wrong("4b", "residual through f", {"return x + ": "return inside + "}, "residual pass through f"),
    Wrong("4b", "no reduction in backward", {"SumGradients.apply(x, group)": "x"}, "split region's entrance"),
    Wrong("4b", "no reduction in forward", {"SumPartials.apply(partial, group)": "partial"}, "not summed over the"),
    Wrong("4b", "reduces in both directions",
          {"\ndef block(": _ALL_REDUCE_BOTH_WAYS, "SumPartials.apply": "Both.apply"},
          "2 times too large. What was summed"),
    Wrong("4b", "a collective that autograd cannot see",
          {"SumPartials.apply(partial, group)": "group.all_reduce(partial)"}, "gets no gradient"),
    Wrong("4b", "two entrances", {"tanh(inside": "tanh(SumGradients.apply(x, group)"}, "share one entrance"),
    # Attention and the vocabulary
    Wrong("5a", "pairs in turn", {"head // per_kv": "head % len(k)"}, "with the KV heads in turn"),
    Wrong("5a", "local head numbers", {"head in heads]": "head in range(len(heads))]"}, "first query head were head 0"),
    Wrong("5a", "scale from the local width", {"is_causal=True": "is_causal=True, scale=wq.shape[1] ** -0.5"},
          "this rank's width"),
    Wrong("5a", "shared KV gradients not summed", {"x, wk, wv = (Sum": "x = SumGradients.apply(x, group)  # "},
          "gradient of `wv` is only this rank's part"),
    Wrong("5b", "missing offset", {"rows.clamp(": "tokens.clamp("}, "Which word is in row 0"),
    Wrong("5b", "foreign rows not zeroed", {" * is_ours[..., None]": ""}, "a word that is not its own"),
    Wrong("5b", "first word left out", {"rows >= 0": "rows > 0"}, "Word 0 gets zeros"),
    Wrong("5c", "local maximum", {'group.all_reduce(logits.detach().amax(dim=1), op="max")': "logits.detach().amax(1)"},
          "its own largest logit"),
    Wrong("5c", "no maximum", {"shifted = logits - ": "shifted = logits  # "}, "in the thousands, .*NaN or infinity"),
    Wrong("5c", "missing offset", {"labels - group.rank * words": "labels"}, "Which word is in column 0"),
    Wrong("5c", "ignored labels counted", {"losses[labels != -100]": "losses"}, "counts the padding as tokens"),
    Wrong("5c", "ignored labels in the count", {"losses[labels != -100]": "(losses * (labels != -100))"},
          "not out of the count"),
    Wrong("5c", "smoothing by the local vocabulary", {"(words * group.size)": "words"}, "by one rank's words"),
    Wrong("5c", "logits gathered", {"    words = logits.shape[1]": """    import torch.nn.functional as F
    words = logits.shape[1]
    whole = SumPartials.apply(F.pad(logits, (group.rank * words, (group.size - 1 - group.rank) * words)), group)
    return F.cross_entropy(whole, labels, label_smoothing=smoothing)"""}, "need the others' logits"),
    # Sequence parallelism
    Wrong("6a", "the batch axis", {"(x, dim=1)": "(x)", "(partial, dim=1)": "(partial)"}, "Along which dimension"),
    Wrong("6a", "slices in backward", {"ctx.group.reduce_scatter(grad, dim=1)":
                                       "grad.chunk(ctx.group.size, 1)[ctx.group.rank]"}, "`shift` has only what came"),
    Wrong("6a", "norm gradients not summed", {_NO_EXTRA_SUMS: "bias = SumGradients.apply(bias, group)"},
          "gradient of `shift` is only this rank's part"),
    Wrong("6a", "norm gradients averaged",
          {"    normed = ": "    gain.register_hook(lambda grad: grad / group.size)\n    normed = "},
          "`gain` is exactly 2 times too small"),
    Wrong("6a", "an all-reduce and a slice", {"group.reduce_scatter(partial, dim=1)":
                                              "group.all_reduce(partial).chunk(group.size, 1)[group.rank]"},
          "need the sum for every token"),
    Wrong("6b", "keeps the gathered input",
          {"ctx.group = group": "ctx.group, ctx.all = group, group.all_gather(shard)"},
          "forward keeps"),
    Wrong("6b", "local tokens only",
          {"group.all_gather(shard).T @ grad": "shard.T @ grad.chunk(group.size)[group.rank]"},
          "`weight` comes from this rank's own tokens"),
    Wrong("6b", "slices in backward", {"group.reduce_scatter(grad @ weight.T)":
                                       "(grad @ weight.T).chunk(group.size)[group.rank]"},
          "`shard` has only what came"),
    # Overlap
    Wrong("7a", "wrong slot", {"(group.rank - step)": "(group.rank + step)"}, "Whose shard arrives first"),
    Wrong("7a", "never waits", {"shard = arrival()": "pass"}, "own shard in every step"),
    Wrong("7b", "waits at once", {"arrival = group.shift(total)": "got = group.shift(total)(); arrival = lambda: got"},
          "no transfer can run beside a matmul"),
    Wrong("7b", "own contribution lost", {"ours + arrival()": "ours * (step < group.size - 1) + arrival()"},
          "lacks this rank's own contribution"),
    Wrong("7b", "multiplies everything in each step",
          {_OWN_ROWS: "ours = (x @ weight).chunk(group.size)[(group.rank - 1 - step) % group.size]"},
          "times the multiplications"),
    # Signals
    Wrong("8a", "flag before data", {"    dev.main.signal(reader)  # written": "    #",
                                     "    dev.fork()": "    dev.fork(); dev.main.signal(reader)"},
          "Nothing makes `copier` of rank 1 wait for `main` of rank 0"),
    Wrong("8a", "used before it has landed", {"dev.main.after(dev.copier)": "pass"}, "that is what `after` does"),
    Wrong("8a", "reused before it is read",
          {"dev.copier.signal(source)": "#", "dev.main.wait(reader, dev.copier)": "#"},
          "belongs to the next schedule"),
    Wrong("8a", "all in one line", {"dev.main.matmul(mine,": "dev.join(); dev.main.matmul(mine,"},
          "makes `mine` really have to wait for"),
    Wrong("8b", "waits before it signals", {"dev.main.signal(reader)": _FIRST_WAIT,
                                            f"{_FIRST_WAIT}  # and": "dev.main.signal(reader)  #"}, "in a circle"),
    Wrong("8b", "the tail dropped",
          {"range(0, len(x), rows)": "range(0, len(x) - rows + 1, rows)"}, "Unwritten memory"),
    Wrong("8b", "a box for everything", {"[rows, x.shape[1]]": "x.shape"}, "more than the one box"),
    Wrong("9a", "one piece", {"len(x), chunks)": "len(x), 1)"}, r"first piece leave.*ready\?$"),
    Wrong("9a", "all start at rank 0", {"in dev.peers():": "in sorted(dev.peers()):"}, "share its link"),
    Wrong("9b", "pulls from the owner", {"shards.on(source)": "shards.on(owner)"}, "which is not rank - 1"),
    Wrong("9b", "whole shards", {"len(shard), chunks)": "len(shard), 1)"}, "only 67% of the transfer time can hide"),
    Wrong("12b", "accumulates on two streams", {"dev.main.matmul(grad_weight": "(s := dev.next_compute_stream())"
                                                ".after(dev.copier); s.matmul(grad_weight"}, "(?s)Race.*grad_weight"),
    Wrong("12b", "the second gather is not hidden", {"gather(dev, shard, chunks, add)": "later = []; "
          "gather(dev, shard, chunks, lambda *piece: later.append(piece)); [add(*piece) for piece in later]"},
          "Which of backward's two transfers"),
    Wrong("12b", "a blocking gather", {"p2p.run(group, output, y, shard, weight, chunks)":
                                       "y = (group.all_gather(shard) @ weight)[None]"}, "the group's all_gather"),
    Wrong("12b", "the finished op", {"p2p.run(group, output, y, shard, weight, chunks)": "import minitp; "
          "y = minitp.all_gather_matmul(shard, [weight], group)[0][None]"}, "minitp's finished `all_gather_matmul`"),
    # The cost model, and traces
    Wrong("10a", "no fill", {"max(landed, multiplied) +": "landed +"}, "could start at time 0"),
    Wrong("10a", "no drain", {"return max(landed, ": "return max(0, "}, "still be on its way"),
    Wrong("10a", "one latency", {"+ latency +": "+ latency * (start == 0) +"}, "only the first piece paid the link"),
    Wrong("10a", "the tail dropped", {"range(0, rows, each)": "range(0, rows - each + 1, each)"}, "the short piece"),
    Wrong("10a", "always the most chunks", {"return min(range": "return 64  # "}, "Is a piece free"),
    Wrong("10b", "looks at one rank", {"> 1.5 * min(computing)": "> 1.5"}, "compute for equally long"),
    # Kernels
    Wrong("11a", "tail not masked", {"bytes - bytes % 16": "bytes"}, "outside its buffers|data race"),
    Wrong("11a", "a byte at a time", {"bytes - bytes % 16": "0"}, "do not pass through load16"),
    Wrong("11b", "relaxed store", {"store_release(team.flags[peer]": "store_relaxed(team.flags[peer]"},
          "(?s)data race.*11b_push_and_signal.cu:.*What carries the data"),
    Wrong("11b", "no block sync", {"__syncthreads();": ""}, "other threads of its block"),
    Wrong("11b", "stale epoch", {"slot, 0, epoch)": "slot, 0, 1)"}, "from the launch before"),
    Wrong("11c", "accumulates in 16 bits", {"sum += ((T*)staged.of[rank])[i].widen()":
                                            "sum = T::narrow(sum + ((T*)staged.of[rank])[i].widen()).widen()"},
          "kept in 16 bits"),
    Wrong("11c", "the finished helper", {"T::narrow(sum);": "sum_range<T>();"}, "minitp's finished `sum_range`"),
    # Training
    Wrong("12a", "the local norm", {"group.all_reduce(ours)": "ours"}, "this rank's own gradients"),
    Wrong("12a", "copies counted on every rank",
          {"(group.all_reduce(ours) + sum(": "group.all_reduce(ours + sum("}, "once for every rank"),
    Wrong("12a", "always scales", {"if norm > max_norm:": "if True:"}, "has grown"),
]
# fmt: on
