-- A replica has one lease on all that it holds or waits for. Times are in milliseconds.

local leases, sessions, schedulers = key('leases'), key('sessions'), key('schedulers')

local function release(holder)
  for _, releaser in ipairs(releasers) do
    releaser(holder)
  end
end

local function dismiss(holder)
  release(holder)
  redis.call('ZREM', leases, holder)
  redis.call('HDEL', sessions, holder)
end

-- Grants nothing for a while, so that the replicas can send again what they hold.
local function close(period)
  redis.call('SET', key('opens_at'), now + period)
  redis.call('DEL', schedulers)
  publish('renew', true)
end

-- `term` is the length of a lease, and `period` the time between two renewals.
function steps.renew(term, period)
  local newest = tonumber(redis.call('ZRANGE', leases, -1, -1, 'WITHSCORES')[2])
  redis.call('ZADD', leases, now + term, replica)
  local expired = redis.call('ZRANGEBYSCORE', leases, '-inf', now)
  -- If no replica has renewed for two periods, Redis itself was down, and those whose leases ran out may be alive.
  if not newest or (#expired > 0 and newest - term + 2 * period < now) then
    close(period)
  end
  for _, holder in ipairs(expired) do
    dismiss(holder)
  end
  local oldest, holders = replica, redis.call('ZRANGE', leases, 0, -1)
  for _, holder in ipairs(holders) do
    oldest = holder < oldest and holder or oldest
  end
  -- Renewing as the first lease ends frees a dead replica's slots without delay.
  local first_end = redis.call('ZRANGE', leases, 0, 0, 'WITHSCORES')[2] - now
  local again = math.min(period, first_end, opens_in() > 0 and opens_in() or period)
  return { is_open = opens_in() == 0, again = again, oldest = oldest, replicas = #holders }
end

-- The steps that follow in the same call say what the replica holds now.
function steps.join(period, installation)
  for _, earlier in ipairs({ 'llmflow:leases', 'llmflow:2:leases', 'llmflow:3:leases' }) do
    if redis.call('ZCOUNT', earlier, now, '+inf') > 0 then
      error({ err = 'OLDER a replica of an earlier version is running; this one waits until all have stopped' })
    end
  end
  -- Two installations would count each other's slots and spend, and could choose one leader between them.
  local owner = redis.call('GET', key('installation'))
  if owner and owner ~= installation and redis.call('ZCOUNT', leases, now, '+inf') > 0 then
    error({ err = 'TAKEN a gateway with another secret key uses this database; give each its own number' })
  end
  redis.call('SET', key('installation'), installation)
  -- After a restart or a failover, the last writes may be missing.
  local server = redis.call('INFO', 'server'):match('run_id:(%x+)') or ''
  if redis.call('GET', key('server')) ~= server then
    redis.call('SET', key('server'), server)
    close(period)
  end
  release(replica)
  redis.call('HSET', sessions, replica, session)
end

function steps.leave()
  dismiss(replica)
end

-- Puts a question to every replica, and says which of them have a lease and so should answer.
function steps.question(event)
  publish('question', event)
  return redis.call('ZRANGE', leases, 0, -1)
end

function steps.answer(asker, event)
  send(asker, 'answer', event)
end
