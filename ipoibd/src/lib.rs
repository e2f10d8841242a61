//! IP over InfiniBand in userspace.
