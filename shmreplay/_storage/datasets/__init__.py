"""Other people's datasets. One loads as its writer meant, or is refused with its arrays listed.

| Step | Gives | In |
| --- | --- | --- |
| List | Each file's arrays, by name | `files`, `npz`, `h5` |
| Split | The parts: the whole file, or a table for each episode | `shapes`, `tianshou` |
| Compare | The columns that all the parts have | `columns` |
| Name | Each column's role, from one table of names or from `keys=` | `names`, `roles` |
| Survey | Where episodes end and how, and which rows are dummies | `survey`, `episodes` |
| Read | Blocks for a ring | `steps`, `sources` |

Each step tells a `Report` what it left out or assumed, which makes one warning.
"""
