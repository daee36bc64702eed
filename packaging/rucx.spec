# scripts/package defines version and stage, a folder with the files under usr/.

# The files are packed as they are, in a form that RHEL 8 reads.
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w9.gzdio

Name: rucx
Version: %{version}
Release: 1
Summary: Fast communication between processes, and a drop-in for UCX's libucp
License: MIT OR Apache-2.0
Suggests: libibverbs
# A package that needs UCX's libucp.so.0 must not be given this one, which the linker does not find.
AutoProv: no

%description
Tagged messages, active messages, streams and remote memory over shared
memory, TCP and RDMA. The rucx program runs MPI jobs on the library, measures
it, and explains the network.

The library has a folder of its own, and does not displace an installed UCX.

%install
cp -a "%{stage}/usr" "%{buildroot}"

%files
/usr/bin/rucx
/usr/include/rucx
/usr/lib/pkgconfig/rucx.pc
/usr/lib/rucx
/usr/share/bash-completion/completions/rucx
/usr/share/doc/rucx
/usr/share/fish/vendor_completions.d/rucx.fish
/usr/share/man/man1/rucx*
/usr/share/modulefiles/rucx
/usr/share/zsh/vendor-completions/_rucx
