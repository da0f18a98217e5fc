from quantgate.cli.main import main

raise SystemExit(main())
