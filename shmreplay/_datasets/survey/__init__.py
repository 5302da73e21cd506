"""From columns that have roles to episodes.

| Step | Gives | In |
| --- | --- | --- |
| Cut | Parts that have one time axis, and only real rows | `env_axis`, `lists`, `padding` |
| Survey | What the indicators, such as `done`, say at each row | `survey` |
| Settle | The episodes | `episodes`, from `candidates`, `boundaries`, `alignment`, `endings` |
"""
