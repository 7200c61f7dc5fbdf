from discover.cli.main import main

raise SystemExit(main())
