"""The best profile that there is for a job."""

from wattshed.model.cluster import Cluster
from wattshed.model.job import Job
from wattshed.model.profile import Curve, Point, Profile

_EXPECTED_SIGMA = 0.35


class Estimator:
    def profile(self, job: Job, cluster: Cluster) -> Profile | None:
        if job.spec.profile is not None or job.spec.expect_s is None:
            return job.spec.profile
        curve = Curve((Point(1.0),), _EXPECTED_SIGMA)
        curves = {pool.sorts[0].type: curve for pool in cluster.pools}
        return Profile(curves, job.spec.expect_s, "expected")
