from ortrocm.cli import main

raise SystemExit(main())
