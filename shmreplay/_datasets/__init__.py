"""Other people's datasets. The loader invents nothing: a dataset loads if what it holds, or what
`keys=` says, settles its time axis, its episodes' boundaries and endings, and which rows are steps.

Every format goes the same way, which `opening` follows:

| Step | Gives | In |
| --- | --- | --- |
| List | The parts, each a table of named arrays: the whole file, or one episode | `formats/` |
| Compare | The columns that all the parts have | `columns` |
| Name | Each column's role: by `keys=`, its format's convention, or its name | `names`, `roles` |
| Survey | The episodes | `survey/` |
| Read | Blocks for a ring, whose pictures are not yet decoded | `steps`, `sources` |

A step that cannot settle something raises a `Refusal` with the possible answers, each as entries of
`keys=`. `opening` tries them, and advises those that load. An answer settles only its own question.
What is left out is told to a `Report`, which makes one warning.
"""
