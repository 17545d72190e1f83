"""Generated prompts are made of these words. A change here changes every seed's prompts."""

ADJECTIVES = (
    "amber", "brave", "calm", "dusty", "eager", "faint", "gentle", "hollow", "icy", "jolly", "keen", "lively",
    "mellow", "narrow", "olive", "proud", "quiet", "rusty", "silver", "tidy", "upbeat", "velvet", "wild",
)  # fmt: skip
NOUNS = (
    "anchor", "badger", "candle", "daisy", "engine", "falcon", "garden", "harbor", "island", "jacket",
    "kettle", "lantern", "meadow", "napkin", "otter", "pebble", "quilt", "river", "saddle", "tunnel",
)  # fmt: skip
# The filler has no digits.
FILLER = """\
The town grew up along the river, and most of its streets still bend the way the water does.
Bakers open before dawn, so the first smell of any morning is warm bread.
A good map leaves out far more than it shows, and that is why it can be read at all.
People who keep bees tend to speak slowly, as if they had learned it from their work.
When the wind turns to the west, the fishing boats stay tied to the quay.
Nobody remembers who planted the chestnut trees around the square.
It is easier to mend a wall in spring than to rebuild it in autumn.
The library keeps its oldest books in a cool room at the back of the building.
Children learn the shortcuts through the orchards long before they learn the roads.
A carpenter will tell you that the wood goes on moving for years after the tree is felled.
In wet summers the hay is cut late, and everyone watches the sky.
Travellers often stop for a meal and end up staying for the night.
Most arguments at the market are about the weather, and none of them is ever settled.
The schoolteacher walks home across the fields whenever the ground is dry.
Old tools are kept because they fit the hand, not because they are better made.
After a storm, the beach is covered with weed, rope and pieces of painted wood.
Learning a language is mostly a matter of being willing to sound foolish.
The mill has not ground any flour for a long time, but its wheel is still oiled.
Soup tastes better on the second day, although cooks disagree about the reason.
Sheep follow the same paths so faithfully that the hills are lined with them.
A letter takes longer to write than a message, and it is usually kept for longer too.
On clear evenings you can see the lights of the next village across the valley.
The ferryman knows the depth of the channel by the colour of the water.
Gardeners spend the winter making plans that the spring will ignore.
Every house on the hill has a bench that faces the setting sun.
The choir meets in the hall because the church is too cold for singing.
It takes patience to teach a young horse to stand still.
Fog settles in the low meadows at night and lifts by the middle of the morning.
The doctor says that walking cures more of her patients than she does.
Stories change a little with each telling, and the best parts grow the fastest.
Apples are stored on wooden racks, where they keep until the end of winter.
A bridge is noticed only on the days when it is closed.
The potter works with the door open so that passers-by can watch.
Swallows return to the same barn every year and repair the nests they left.
Good neighbours lend their ladders and forget to ask for them back.
By late afternoon the shops are quiet and the cats have taken over the doorsteps.
The railway arrived late and left early, and its track is now a footpath.
Anyone can light a fire, but keeping it low and steady is a skill.
The first frost turns the vines red almost overnight.
At the end of the harvest there is a supper, and the tables are carried into the street.
""".splitlines()
