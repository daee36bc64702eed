"""A Spack recipe. Copy this folder into a package repository as `rucx`, and see docs/clusters.md."""

from spack.package import Executable, Prefix, Spec, depends_on, license, version, which
from spack_repo.builtin.build_systems.generic import Package


class Rucx(Package):
    """Fast communication between processes, and a drop-in for UCX's libucp."""

    # It is built from a checkout, by `spack dev-build`.
    has_code = False
    license("MIT OR Apache-2.0")
    version("0.1.0")

    depends_on("c", type="build")
    depends_on("rust@1.93:", type="build")

    def install(self, spec: Spec, prefix: Prefix) -> None:
        which("cargo", required=True)("build", "--locked", "--release", "--target-dir", "target")
        Executable("packaging/install")("target/release", prefix)
