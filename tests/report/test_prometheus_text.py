from wattshed.report.prometheus import Histogram, Metric, render


def test_labels_are_escaped_and_unknown_values_are_left_out():
    metric = Metric("watts", "gauge", "Two\nlines.").add(1.5, name='a"\\\nb').add(None, name="c")
    assert render([metric.add(float("inf"))]).decode().splitlines() == [
        r"# HELP watts Two\nlines.",
        "# TYPE watts gauge",
        r'watts{name="a\"\\\nb"} 1.5',
        "watts +Inf",
    ]


def test_a_histograms_buckets_add_up_and_include_their_bounds():
    histogram = Histogram([0.5, 1])
    for value in (0.5, 0.75, 4):
        histogram.observe(value)
    assert Metric("s", "histogram", "").add(histogram, job=7).lines[2:] == [
        's_bucket{job="7",le="0.5"} 1',
        's_bucket{job="7",le="1"} 2',
        's_bucket{job="7",le="+Inf"} 3',
        's_sum{job="7"} 5.25',
        's_count{job="7"} 3',
    ]
