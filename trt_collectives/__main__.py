from trt_collectives.cli.main import main

raise SystemExit(main())
