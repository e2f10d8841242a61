# packaging/build-rpm defines the macros, and lays out the files and the scripts beforehand.

# What rpm 4.14 can read, and none of the steps that are for a package built from source.
%global _binary_payload w6.xzdio
%global _build_id_links none
%global __os_install_post %{nil}

Name: ipoibd
Version: %{ipoibd_version}
Release: %{ipoibd_release}
Summary: IP over InfiniBand in userspace
License: MIT OR Apache-2.0
Packager: %{ipoibd_packager}
Requires: iproute, kmod, procps-ng, systemd >= 239
Requires(post): systemd
Requires(preun): findutils, gawk, iproute, systemd
Suggests: containernetworking-plugins, infiniband-diags, rdma-core

%description
ipoibd runs an IPoIB interface (RFC 4391, datagram mode) over libibverbs. The
host sees an Ethernet TAP device, and the fabric an ordinary IPoIB node.

Installing it starts nothing. Programs that use rdma_cm still need the
kernel's IPoIB interface, which can run beside it.

%install
cp -a "%{ipoibd_root}/." "%{buildroot}"

%post -f %{_topdir}/post

%preun -f %{_topdir}/preun

%postun -f %{_topdir}/postun

%files
%dir /etc/ipoibd
%config(noreplace) /etc/ipoibd/ipoibd.toml
/usr/bin/ipoibd
/usr/libexec/cni
/usr/lib/systemd/*/*
/usr/lib/sysusers.d/*
/usr/lib/udev/rules.d/*
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/ipoibd
/usr/share/zsh/site-functions/*
%doc /usr/share/doc/ipoibd
%doc /usr/share/man/*/*
