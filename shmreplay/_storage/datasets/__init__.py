"""Other people's datasets. The loader invents nothing: a dataset loads if what it holds, or what
`keys=` says, settles its time axis, its episodes' boundaries and endings, and which rows are steps.

| Step | Gives | In |
| --- | --- | --- |
| List | Each file's arrays, by name | `files`, `npz`, `h5` |
| Split | The parts: the whole file, or a table for each episode | `shapes`, `tianshou` |
| Compare | The columns that all the parts have | `columns` |
| Name | Each column's role, from one table of names or from `keys=` | `names`, `roles` |
| Cut | Parts that have one time axis, and only real rows | `env_axis`, `lists`, `padding` |
| Survey | What its indicators, such as `done`, say at each row | `survey` |
| Settle | The episodes | `episodes`, from `candidates`, `boundaries`, `alignment`, `endings` |
| Read | Blocks for a ring | `steps`, `sources` |

LeRobot's folders (`lerobot`, `parquet`, `pictures`) and Zarr (`zarr_store`) come as a part for each
episode. Their writers settle every role, so `framewise` states those in place of the cutting.

A step that cannot settle something raises a `Refusal` with the possible answers, each as entries of
`keys=`. `opening` tries them, and advises those that load. An answer settles only its own question.
What is left out is told to a `Report`, which makes one warning.
"""
