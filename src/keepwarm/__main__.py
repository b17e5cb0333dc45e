from keepwarm.cli import main

raise SystemExit(main())
