"""The ops for object detection, against plain loops over boxes."""

import functools
import math

import numpy as np
import torch

from tests.ops.record import Call, altered, simple
from tests.ops.records.convolutions import bilinear
from tests.tensors import ints, ones, pullback


def boxes(*shape):
    corner = torch.rand(*shape, 2) * 10
    return torch.cat([corner, corner + 3 + torch.rand(*shape, 2) * 8], -1)


def shared(a, b, margin=0):
    return math.prod(max(0, min(a[i + 2], b[i + 2]) - max(a[i], b[i]) + margin) for i in (0, 1))


def size(box, margin=0):
    return shared(box, box, margin)


def iou(a, b):
    return shared(a, b) / (size(a) + size(b) - shared(a, b))


def iou_table(found, truths, mode):
    """The samples in float32 are the 950's."""

    def one(a, b):
        both = shared(a, b, 0.01 * (found.dtype is torch.float32))
        return both / (size(b, 0.01) + (0 if mode else size(a, 0.01) - both))

    return torch.tensor([[one(a, b) for a in found.tolist()] for b in truths.tolist()], dtype=found.dtype)


def half_iou_samples():
    # The areas are rounded to float16's precision. The largest areas are beyond its range.
    pairs = [(boxes(3).half() * scale, boxes(4).half() * scale, mode) for scale, mode in ((1, 0), (1, 1), (64, 0))]
    return [Call(*pair).within(rtol=4e-3, atol=1e-3) for pair in pairs]


BAD_BOXES = Call(ones(4, 2), ones(2, 4)), r"must have shape \[n, 4\]"
simple("npu_iou", iou_table, lambda: [*half_iou_samples(), Call(boxes(3), boxes(2), 0).on("950")], BAD_BOXES)
simple("npu_ptiou", iou_table, half_iou_samples, BAD_BOXES)


def aspect(a, b):
    return 4 / math.pi**2 * (torch.atan((a[2] - a[0]) / (a[3] - a[1])) - torch.atan((b[2] - b[0]) / (b[3] - b[1]))) ** 2


def pair_score(kind, a, b, mode):
    width, height = (max(a[i + 2], b[i + 2]) - min(a[i], b[i]) for i in (0, 1))
    if kind == "g":
        return iou(a, b) - 1 + (size(a) + size(b) - shared(a, b)) / (width * height)
    overlap = shared(a, b) / size(b) if mode else iou(a, b)
    score = overlap - sum((a[i] + a[i + 2] - b[i] - b[i + 2]) ** 2 / 4 for i in (0, 1)) / (width**2 + height**2)
    v = aspect(a, b)
    return {"d": score, "c": score - (v / (1 - overlap + v)).detach() * v, "aspect": v}[kind]


def scores(kind, found, truths, trans, is_cross, mode=0):
    found, truths = (
        [(x - w / 2, y - h / 2, x + w / 2, y + h / 2) if trans else (x, y, w, h) for x, y, w, h in columns.t()]
        for columns in (found, truths)
    )
    rows = [[(a, b) for a in found] for b in truths] if is_cross else [zip(found, truths, strict=True)]
    table = torch.stack([torch.stack([pair_score(kind, *pair, mode) for pair in row]) for row in rows])
    return table.t() if kind == "g" else table


def pair_samples(kind):
    yield Call(boxes(5).t(), boxes(5).t(), True, False)
    if kind != "g":
        yield from (Call(boxes(3).t(), boxes(2).t(), False, True, mode).forward_only() for mode in (0, 1))


def score_gradients(kind, grad, found, truths, *rest):
    return pullback(lambda *pair: scores(kind, *pair, True, False), (found, truths), grad)


BAD_COLUMNS = Call(ones(3, 4), ones(3, 4), True, False), r"must have shape \[4, n\]"
for kind, refusal in (
    ("g", (Call(ones(4, 1), ones(4, 1)), "giou backward only support trans==True")),
    ("d", (Call(ones(4, 1), ones(4, 2)), "gtboxes must have shape")),
    ("c", (Call(ones(4, 1), ones(4, 1), True, False).on("950"), "a multiple of 1024")),
):
    samples, extra = functools.partial(pair_samples, kind), [None] * (kind == "c")
    simple(f"npu_{kind}iou", functools.partial(scores, kind), samples, BAD_COLUMNS, refusal)
    simple(
        f"npu_{kind}iou_backward",
        functools.partial(score_gradients, kind),
        lambda kind=kind, extra=extra: [
            Call(torch.randn((5, 1) if kind == "g" else (1, 5)), *boxes(2, 5).mT, *extra, True, False)
        ],
        (Call(ones(1, 1), ones(4, 1), ones(4, 1), *extra), "must be True, False and 0"),
    )
simple("_npu_ciou", lambda *a: (scores("c", *a), scores("aspect", *a)), lambda: pair_samples("c"), BAD_COLUMNS)


def outline(box):
    x, y, w, h, angle = box
    turn = np.exp(1j * math.radians(angle))
    return [complex(x, y) + complex(i * w, j * h) / 2 * turn for i, j in ((-1, -1), (1, -1), (1, 1), (-1, 1))]


def edges(points):
    return zip(points, points[1:] + points[:1], strict=True)


def rotated_area(a, b):
    """Sutherland and Hodgman's clipping."""
    points = outline(a)
    for start, end in edges(outline(b)):
        clipped = []
        for p, q in edges(points):
            near, far = (((z - start) / (end - start)).imag for z in (p, q))
            clipped += [p] * bool(near >= 0) + (
                [p + (q - p) * near / (near - far)] if (near >= 0) != (far >= 0) else []
            )
        points = clipped
    return sum((p.conjugate() * q).imag for p, q in edges(points)) / 2


def rotated_iou(a, b, mode=0):
    return rotated_area(a, b) / (a[2] * a[3] + (0 if mode else b[2] * b[3] - rotated_area(a, b)))


def centred(box):
    return [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2, box[2] - box[0], box[3] - box[1], *box[4:]]


def rotated(*shape):
    return torch.cat([boxes(*shape), torch.rand(*shape, 1) * 360 - 180], -1)


def rotated_table(measure, found, queries, trans, *mode):
    read = centred if trans else list
    images = zip(found.tolist(), queries.tolist(), strict=True)
    return torch.tensor([[[measure(read(a), read(b), *mode) for b in bs] for a in rows] for rows, bs in images]).float()


def rotated_samples(*mode):
    # Equal, touching, nested and turned by a right angle.
    awkward = torch.tensor(
        [[[0.0, 0, 2, 4, 0], [2, 0, 2, 4, 0], [0, 0, 4, 2, 90], [0, 1, 2, 2, 180], [0, 0, 2, 4, 30]]]
    )
    pairs = (rotated(2, 6), rotated(2, 5), False), (rotated(1, 4), rotated(1, 4), True), (awkward, awkward, False)
    return [Call(*pair, *mode) for pair in pairs]


BAD_ROTATED = Call(ones(1, 5, 2), ones(1, 5, 2)), r"must have shape \[batch, n, 5\]"
simple("npu_rotated_overlaps", functools.partial(rotated_table, rotated_area), rotated_samples, BAD_ROTATED)
simple(
    "npu_rotated_iou",
    functools.partial(rotated_table, rotated_iou),
    lambda: rotated_samples(0) + rotated_samples(1),
    BAD_ROTATED,
    (Call(ones(1, 1, 5), ones(1, 1601, 5)), "at most 1600 boxes"),
)


def offsets(anchors, truths, extra=0):
    (x, y, w, h, *_), (gx, gy, gw, gh, *_) = centred(anchors.unbind(1)), centred(truths.unbind(1))
    w, h, gw, gh = (side + extra for side in (w, h, gw, gh))
    return torch.stack([(gx - x) / w, (gy - y) / h, (gw / w).log(), (gh / h).log()], 1)


def moved(anchors, deltas, extra=0):
    (x, y, w, h, *_), (dx, dy, dw, dh, *_) = centred(anchors.unbind(1)), deltas.unbind(1)
    x, y, w, h = (
        x + dx * (w + extra),
        y + dy * (h + extra),
        (w + extra) * dw.exp() - extra,
        (h + extra) * dh.exp() - extra,
    )
    return torch.stack([x - w / 2, y - h / 2, x + w / 2, y + h / 2], 1)


def slope(box):
    return (box[:, 4:].double() * math.pi / 180).tan().float()


def rotated_decode(anchors, deltas, weight):
    deltas = deltas / weight[:, None]
    return torch.cat([moved(anchors, deltas), (slope(anchors) + deltas[:, 4:]).atan() * 180 / math.pi], 1)


def decode(rois, deltas, *rest):
    (height, width), most = rest[8], -math.log(rest[9])
    deltas = deltas * torch.tensor(rest[4:8]) + torch.tensor(rest[:4])
    deltas[:, 2:].clamp_(-most, most)
    return moved(rois, deltas, 1).clamp(torch.zeros(4), torch.tensor([width, height] * 2) - 1)


def yolo(anchors, truths, stride):
    shift = torch.stack(centred(truths.t())[:2], 1) - torch.stack(centred(anchors.t())[:2], 1)
    return torch.cat([(shift / stride[:, None] + 0.5).clamp(1e-6, 1 - 1e-6), offsets(anchors, truths)[:, 2:]], 1)


MOMENTS = 0.1, 0.2, -0.1, 0.0, 0.5, 0.4, 2.0, 1.0
BAD_CODER = Call(ones(1, 5, 2), ones(1, 5, 2), ones(4)), r"weight must have shape \[5\]"
simple(
    "npu_rotated_box_encode",
    lambda a, b, weight: torch.cat([offsets(a, b), slope(b) - slope(a)], 1) * weight[:, None],
    lambda: [Call(*rotated(2, 2, 3).mT, torch.rand(5) + 1)],
    BAD_CODER,
)
simple(
    "npu_rotated_box_decode",
    rotated_decode,
    lambda: [Call(rotated(2, 3).mT, torch.randn(2, 5, 3), torch.rand(5) + 1)],
    BAD_CODER,
)
simple(
    "npu_bounding_box_encode",
    lambda a, b, *moments: (offsets(a, b, 1) - torch.tensor(moments[:4])) / torch.tensor(moments[4:]),
    lambda: [Call(boxes(5), boxes(5), *MOMENTS).within(rtol=2e-3, atol=1e-3)],  # the card works in float16
    (Call(ones(2, 4), ones(3, 4), *MOMENTS), r"ground_truth_box must have shape \[2, 4\]"),
)
simple(
    "npu_bounding_box_decode",
    decode,
    lambda: [Call(boxes(9), torch.randn(9, 4), *MOMENTS, [12, 20], 0.3)],
    (Call(ones(2, 4), ones(2, 4), *MOMENTS, [9, 9], 0), "wh_ratio_clip must be positive"),
)
simple(
    "npu_yolo_boxes_encode",
    yolo,
    lambda: [Call(boxes(4), boxes(4), ints(2, 8, 16, 32))],
    (Call(ones(1, 4), ones(1, 4), ints(2).long()), "int32 strdie tensor expected"),
    (Call(ones(20481, 4), ones(20481, 4), ints(2)), r"only support max \[20480\]"),
)


def response_flags(truths, shape, stride, count):
    flags = torch.zeros(*shape, count, dtype=torch.uint8)
    for x, y, *_ in map(centred, truths.tolist()):
        flags[min(int(y // stride[1]), shape[0] - 1), min(int(x // stride[0]), shape[1] - 1)] = 1
    return flags.view(-1)


def assign(assigned, overlaps, flags, best, best_truth, truth_best, truth_anchor, count, least, floor, to_all):
    assigned = assigned.clone()
    for anchor in flags.nonzero()[:, 0]:
        if best[anchor] > least:
            assigned[anchor] = best_truth[anchor] + 1
        for truth in range(count):
            is_best = overlaps[truth, anchor] == truth_best[truth] if to_all else truth_anchor[truth] == anchor
            if is_best and truth_best[truth] > floor:
                assigned[anchor] = truth + 1
    return assigned


def assign_samples():
    """Each threshold decides an anchor, the second truth has a tie, and `num_gts` leaves the last truth out."""
    overlaps = torch.tensor(
        [
            [0.9, 0.6, 0.5, 0.0, 0.0, 0.0, 0.9, 0.0],
            [0.0, 0.0, 0.0, 0.3, 0.3, 0.0, 0.0, 0.0],
            [0.0, 0.0, 0.0, 0.0, 0.0, 0.1, 0.0, 0.0],
            [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.4],
        ]
    )
    maxima = [part for dim in (0, 1) for part in (overlaps.amax(dim), overlaps.argmax(dim).int())]
    return [Call(-ones(8), overlaps, (torch.arange(8) != 6).byte(), *maxima, 3, 0.5, 0.2, x) for x in (True, False)]


simple(
    "npu_anchor_response_flags",
    response_flags,
    lambda: [Call(boxes(6), [3, 5], [2, 4], 2)],
    (Call(ones(1, 4), [2, 2], [0, 1], 1), "stride must hold 2 sizes of 1 or more"),
)
simple(
    "npu_grid_assign_positive",
    assign,
    assign_samples,
    (Call(*[ones(1)] * 7, 1, 0.5, 0, True), "int32 argmax_overlaps tensor expected"),
)
simple(
    "npu_random_choice_with_mask",
    lambda x, count: (ints(1, 2, 0, 0, 0, 0).view(3, 2), torch.tensor([True, False, False])),
    lambda: [Call(torch.arange(6).view(2, 3) == 5, 3)],  # with one true element, nothing is left to chance
    (Call(ones(2)), "The input.dtype should be bool"),
    (Call(ones(2).bool(), 0), "The count must greater than 0"),
)


def suppress(found, marks, threshold, least=-math.inf, measure=iou):
    kept, found = [], found.tolist()
    for index in marks.argsort(descending=True).tolist():
        if marks[index] > least and all(measure(found[index], found[other]) <= threshold for other in kept):
            kept.append(index)
    return kept


def nms_v4(found, marks, most, threshold, least, _):
    kept = suppress(found.view(-1, 2, 2).sort(1).values.view(-1, 4), marks, threshold, least)[:most]
    return ints(*kept, *[0] * (most - len(kept))), torch.tensor(len(kept)).int()


def nms_with_mask(rows, threshold):
    kept = suppress(rows, rows[:, 4], threshold)
    return rows[:, :5], ints(*range(len(rows))), torch.tensor([i in kept for i in range(len(rows))]).byte()


def nms_rotated(found, marks, threshold, least, most, mode):
    found = torch.tensor([[*centred(box)[:4], -box[4]] for box in found.tolist()]) if mode else found
    kept = suppress(found, marks, threshold, least, rotated_iou)[:most]
    return ints(*kept), ints(len(kept))


def batch_nms(found, marks, least, threshold, per_class, most):
    table, counts = torch.zeros(len(found), most, 6), []
    for image, (candidates, columns) in enumerate(zip(found.expand(*marks.shape, 4), marks, strict=True)):
        rows = [
            [*candidates[index, kind], column[index], kind]
            for kind, column in enumerate(columns.t())
            for index in suppress(candidates[:, kind], column, threshold, least)[:per_class]
        ]
        counts.append(min(most, len(rows)))
        table[image, : counts[-1]] = torch.tensor(sorted(rows, key=lambda row: -row[4])[:most])
    return table[..., :4], table[..., 4], table[..., 5], ints(*counts)


simple(
    "npu_nms_v4",
    nms_v4,
    lambda: [
        Call(boxes(12).roll(n, 1), torch.rand(12), n + 9 * (n == 0), *torch.tensor([0.2, 0.3]), True) for n in (0, 2)
    ],
    (Call(ones(2, 4), ones(3), 1, ones(), ones()), "scores must have shape"),
)
simple(
    "npu_nms_with_mask",
    nms_with_mask,
    lambda: [Call(torch.cat([boxes(12), torch.linspace(1, 0, 12)[:, None].expand(12, n)], 1), 0.2) for n in (1, 4)],
    (Call(ones(2, 4), 0.5), r"have shape \[n, 5\] or \[n, 8\]"),
)
simple(
    "npu_nms_rotated",
    nms_rotated,
    # Enough boxes survive to reach the limit, so that the length does not depend on the values.
    lambda: [Call(rotated(40), torch.rand(40), 0.3, 0.1, 4, mode) for mode in (0, 1)],
    (Call(ones(2, 5), ones(2), 0.5, mode=2), "mode must be 0 or 1"),
)
simple(
    "npu_batch_nms",
    batch_nms,
    lambda: [
        Call(boxes(2, 8, q), torch.rand(2, 8, 3), least, 0.2, 2, most) for q, least, most in ((1, 0.3, 4), (3, 0.8, 9))
    ],
    (Call(ones(0, 1, 1, 4), ones(0, 1, 1), 0, 0, 1, 1), "is an empty tensor"),
    (Call(ones(1, 1, 2, 4), ones(1, 1, 3), 0, 0, 1, 1), "input must have shape"),
)


def roi_align(x, rois, scale, tall, wide, samples, mode):
    def places(first, last, bins):
        start, length = first * scale - 0.5 * (mode >= 2), (last + (mode == 1) - first) * scale
        length = length if mode >= 2 else max(length, 1)
        count = samples or math.ceil(length / bins)
        return [[start + (i + (k + 0.5) / count) * length / bins for k in range(count)] for i in range(bins)]

    def sample(image, *point):
        limits = image.shape[1:]
        is_near = all(-1 <= at <= limit for at, limit in zip(point, limits, strict=True))
        return is_near * bilinear(
            image, *(torch.tensor(at).clamp(0, n - 1) for at, n in zip(point, limits, strict=True))
        )

    bins = [
        sum(sample(x[int(image)], row, column) for row in rows for column in columns) / len(rows) / len(columns)
        for image, x1, y1, x2, y2 in rois.tolist()
        for rows in places(y1, y2, tall)
        for columns in places(x1, x2, wide)
    ]
    return torch.stack(bins).view(len(rois), tall, wide, -1).permute(0, 3, 1, 2).to(rois.dtype)


def roi_samples():
    rois = torch.tensor([[1, -5.2, 1.1, 6.3, 7.4], [0, 3.1, 2.2, 3.6, 15.3]])
    return [Call(torch.randn(2, 2, 5, 6), rois, 0.5, 2, 3, *rest) for rest in ((2, 0), (0, 1), (0, 3))]


def roi_gradient(grad, rois, shape, wide, tall, scale, *rest):
    return pullback(lambda x: roi_align(x, rois, scale, tall, wide, *rest), [torch.zeros(shape)], grad)[0]


simple(
    "npu_roi_align",
    roi_align,
    lambda: [*roi_samples(), altered(roi_samples()[0], {1: torch.Tensor.half})],
    (Call(ones(1, 1, 2, 2), ones(1, 4), 1, 1, 1, 2, 0), r"rois must have shape \[n, 5\]"),
    (Call(ones(1, 1, 2, 2), ones(1, 5), 1, 1, 1, 2, 0).needs_values(), "an image's index, below 1"),
    (Call(ones(2, 1, 2, 2), ones(1, 5) / 0, 1, 1, 1, 2, 0).needs_values(), "be finite"),
)
simple(
    "npu_roi_alignbk",
    roi_gradient,
    lambda: [Call(torch.randn(2, 2, 2, 3), c.args[1], [2, 2, 5, 6], 3, 2, 0.5, *c.args[5:]) for c in roi_samples()],
    (Call(ones(1, 1, 2, 2), ones(1, 5), [2, 1, 4, 4], 3, 2, 1, 2), r"input must have shape \[1, 1, 2, 3\]"),
)


def ps_pool(x, rois, scale, group, depth):
    def span(first, last, index):
        start, length = round(first) * scale, (round(last) + 1 - round(first)) * scale
        return slice(math.floor(start + index * length / group), math.ceil(start + (index + 1) * length / group))

    cells = [
        image[(d * group + i) * group + j, span(y1, y2, i), span(x1, x2, j)]
        for image, regions in zip(x, rois.mT.tolist(), strict=True)
        for _, x1, y1, x2, y2 in regions
        for d, i, j in np.ndindex(depth, group, group)
    ]
    return torch.stack([cell.sum() / max(1, cell.numel()) for cell in cells]).view(-1, depth, group, group)


def ps_rois():
    return torch.cat([torch.arange(2.0).view(2, 1, 1).expand(2, 3, 1), boxes(2, 3)], 2).mT


simple(
    "npu_ps_roi_pooling",
    ps_pool,
    lambda: [Call(torch.randn(2, 8, 5, 7), ps_rois(), 0.5, 2, 2)],
    (Call(ones(1, 4, 2, 2), ones(1, 5), 1, 2, 1), "rois only supports at least 3D tensors"),
    (Call(ones(1, 3, 2, 2), ones(1, 5, 1), 1, 2, 1), r"input must have shape \[1, 4, 2, 2\]"),
)
simple(
    "npu_ps_roi_pooling_backward",
    lambda grad, *args: pullback(lambda x: ps_pool(x, *args[:-1]), [torch.zeros(2, 8, 5, 7)], grad)[0],
    lambda: [Call(torch.randn(6, 2, 2, 2), ps_rois(), 0.5, 2, 2, [5, 7])],
    (Call(ones(1, 1, 2, 2), ones(1, 5, 1), 1, 2, 1, [2]), "input_size must hold 2 sizes"),
)
