"""Reading a server's own account of what it served."""

from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families


def get(url):
    with urlopen(url, timeout=30) as response:
        return response.read().decode()


def metric(url, name, **labels):
    """The sum of the samples that have these labels."""
    families = text_string_to_metric_families(get(f"{url}/metrics"))
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def uniform(low, high):
    return {"dist": "uniform", "min": low, "max": high}
