from ebpf_egress.cli.main import main

raise SystemExit(main())
